// An extension module that saves in the ways that only Python's own exit sets off, and in those of saver.cpp.
#include <Python.h>

#include <fstream>

extern "C" void use_without_a_file();

static bool used;

static void save(const char *name) { if (used) std::ofstream(name) << "kept"; }

static PyObject *use(PyObject *, PyObject *) {
    used = true;
    use_without_a_file();
    std::atexit([] { save("exit_handler"); });
    Py_RETURN_NONE;
}

// An object with a native destructor, no __del__ and no open file.
static PyObject *make(PyObject *, PyObject *name) {
    return PyCapsule_New(&used, strdup(PyUnicode_AsUTF8(name)), [](PyObject *self) { save(PyCapsule_GetName(self)); });
}

static PyObject *clean_up_last(PyObject *, PyObject *) {
    Py_AtExit([] { save("last"); });
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"use", use, METH_NOARGS}, {"make", make, METH_O}, {"clean_up_last", clean_up_last, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "keeper", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_keeper() {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddObject(module, "_cleanup", PyCapsule_New(&used, nullptr, [](PyObject *) { save("module"); }));
    return module;
}
