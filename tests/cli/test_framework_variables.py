"""What --framework gives each rank. tests/integration runs the frameworks themselves."""

import json

SHOW = "import json, os; print(json.dumps(dict(os.environ)))"


def variables(cli, *words, code=SHOW):
    seen = map(json.loads, cli.run(*words, "-c", code, env={"CUDA_VISIBLE_DEVICES": ""}).ok().lines)
    return sorted(seen, key=lambda env: int(env["RANK"]))


def test_tensorflow_has_a_reserved_port_for_each_rank(cli):
    serve = """if True:
        import json, os, socket
        config = json.loads(os.environ["TF_CONFIG"])
        host, port = config["cluster"]["worker"][config["task"]["index"]].split(":")
        try:
            socket.socket().bind((host, int(port)))
        except OSError:
            socket.create_server((host, int(port)))  # with SO_REUSEADDR, as servers do
        else:
            raise SystemExit("anybody could have taken the port")
    """
    ranks = variables(cli, "-n", 3, "--framework", "tensorflow", code=f"{serve}\n{SHOW}")
    configs = [json.loads(env["TF_CONFIG"]) for env in ranks]
    workers = configs[0]["cluster"]["worker"]
    assert configs == [
        {"cluster": {"worker": workers}, "task": {"type": "worker", "index": i}} for i in range(3)
    ]
    assert len({*workers, f"127.0.0.1:{ranks[0]['MASTER_PORT']}"}) == 4


def test_tensorflow_is_spared_torch(cli):
    code = "import rankrun, sys; rankrun.init(); print('torch' in sys.modules)"
    assert cli.run("--cold", "--framework", "tensorflow", "-c", code).ok().stdout == "False\n"


def test_deepspeed(cli):
    ranks = variables(cli, "--hosts", "localhost:2", "--framework", "deepspeed")
    names = ("LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
    assert [[env[name] for name in names] for env in ranks] == [["0", "2", "0", "1"], ["1", "2", "0", "1"]]


def test_paddle(cli):
    ranks = variables(cli, "-n", 2, "--framework", "paddle")
    for rank, env in enumerate(ranks):
        assert (env["PADDLE_TRAINER_ID"], env["PADDLE_TRAINERS_NUM"]) == (str(rank), "2")
        assert env["PADDLE_TRAINER_ENDPOINTS"].split(",")[rank] == env["PADDLE_CURRENT_ENDPOINT"]
        assert env["PADDLE_MASTER"] not in env["PADDLE_TRAINER_ENDPOINTS"].split(",")
        assert env["PADDLE_DISTRI_BACKEND"] == "gloo"


def test_jax_listens_on_the_loopback_only(cli):
    [env] = variables(cli, "--framework", "jax")
    assert (
        env["JAX_COORDINATOR_ADDRESS"]
        == env["JAX_COORDINATOR_BIND_ADDRESS"]
        == f"127.0.0.1:{env['MASTER_PORT']}"
    )


def test_a_missing_framework_is_named(cli):
    result = cli.run(
        "--framework", "paddle", "-c", "import rankrun, sys; sys.modules['paddle'] = None; rankrun.init()"
    )
    assert result.returncode == 1
    assert "Install paddlepaddle" in result.stderr
