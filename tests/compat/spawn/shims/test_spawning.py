"""What the shim takes multiprocessing to do. A failure here means that a release has changed that."""


def test_a_queue_and_a_value_travel_by_their_descriptors(cli):
    script = cli.write("""
        import multiprocessing, os, pickle
        from multiprocessing import reduction, resource_tracker, util
        from rankrun.compat._spawn.shims import spawning

        context = multiprocessing.get_context("spawn")
        queue, value, child = context.SimpleQueue(), context.Value("i", 1), context.Process(daemon=True)
        with spawning.as_for_a_child() as fds:
            data = reduction.ForkingPickler.dumps((queue, value))
        assert multiprocessing.connection.Connection in spawning.reducers()
        lineage = spawning.lineage_of(child, "spawn")
        spawning.received[:] = map(os.dup, fds)
        if not (pid := os.fork()):
            spawning.become(lineage)
            own, parent = multiprocessing.current_process(), multiprocessing.parent_process()
            queue, value = pickle.loads(data)
            value.value = 2
            assert resource_tracker.getfd() == spawning.received[0] and util.get_temp_dir() == lineage.folder
            queue.put((own.name, own.daemon, parent.pid == os.getppid(), parent.is_alive()))
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        print(queue.get(), value.value)
    """)
    assert cli.python(script).ok().stdout == "('SpawnProcess-1', True, True, True) 2\n"


def test_the_exit_joins_an_adopted_process_between_the_two_steps(cli):
    script = cli.write("""
        import multiprocessing
        from rankrun.compat._spawn.shims import spawning

        class Popen:
            pid = sentinel = 0
            def poll(self): pass
            def wait(self, timeout): print("joined")

        spawning.at_exit(lambda: print("before"), lambda: print("after"))
        spawning.adopt(multiprocessing.Process(), Popen())
    """)
    assert cli.python(script).ok().stdout.split() == ["before", "joined", "after"]
