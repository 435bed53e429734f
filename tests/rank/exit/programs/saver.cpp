// Saves in each of the ways that only a process's own exit sets off.
#include <cstdio>
#include <cstdlib>
#include <fstream>

static void save(const char *name) { std::ofstream(name) << "kept"; }

static bool used;

static struct Static {
    ~Static() { if (used) save("static_object"); }
} object;

__attribute__((destructor)) static void unloaded() { if (used) save("elf_destructor"); }

extern "C" void use() {
    used = true;
    std::atexit([] { save("exit_handler"); });
    static std::ofstream stream("cpp_stream");
    stream << "kept";
    std::fputs("kept", std::fopen("c_stream", "w"));
}

extern "C" void use_without_a_file() { used = true; }
