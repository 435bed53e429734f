"""multiprocessing asks ForkingPickler's reducer_override, and says when it is spawning."""


def test_the_reducer_is_asked_only_while_a_process_is_spawned(cli):
    script = cli.write("""
        import multiprocessing
        from multiprocessing.reduction import ForkingPickler
        from rankrun._rank.shims.forking_pickler import reduce_when_spawning

        class Sent:
            pass

        def reduce(pickler, item):
            vars(pickler)["note"] = True
            return (str, ("reduced",)) if isinstance(item, Sent) else NotImplemented

        if __name__ == "__main__":
            assert not hasattr(ForkingPickler, "reducer_override"), "the shim would replace Python's own"
            reduce_when_spawning(reduce)
            assert isinstance(ForkingPickler.loads(ForkingPickler.dumps(Sent())), Sent)
            multiprocessing.get_context("spawn").Process(target=print, args=(Sent(),)).start()
    """)
    assert cli.python(script).ok().stdout == "reduced\n"
