"""A process can be made what spawn would make it."""


def test_the_main_script_is_imported_again_and_may_not_start_processes_meanwhile(cli):
    code = """
        import multiprocessing, sys
        from rankrun.compat._torch_testing.shims import spawning

        try:
            facts = spawning.describe_parent()
        except RuntimeError as error:
            print(__name__, "is refused:", "if __name__ == '__main__'" in str(error))
        else:
            assert "authkey" not in facts
            own = sys.modules["__main__"]
            own.__file__ = "another.py"  # as in a rank
            with spawning.inheriting(facts | {"name": "process 1"}):
                print(multiprocessing.current_process().name, multiprocessing.get_start_method())
            spawning.describe_parent()
    """
    assert cli.python(cli.write(code)).ok().stdout == "__mp_main__ is refused: True\nprocess 1 spawn\n"
