import socket

import httpx
import pytest
from click.testing import CliRunner
from starlette.testclient import TestClient

from gradsight._cli import main
from gradsight._viewer import launch
from gradsight._viewer.runs import Runs
from gradsight._viewer.server import application
from tests.synthetic import write_run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    write_run(folder / "after", steps=3)
    write_run(folder / "before")
    return folder


def client_of(runs, host="127.0.0.1"):
    return TestClient(application(Runs([runs]), [host]), base_url="http://localhost")


def test_a_folder_stands_for_its_runs(runs):
    found = client_of(runs).get("/api/runs").json()
    assert [(run["name"], run["last_step"]) for run in found] == [("after", 2), ("before", 4)]


def test_runs_of_one_name_are_told_apart_and_none_is_shown_twice(runs, tmp_path):
    dirs = [write_run(tmp_path / side / "run", steps=1) for side in "ab"]
    assert [run.name for run in Runs([*dirs, dirs[0]]).current()] == ["a/run", "b/run"]


def test_a_range_includes_both_ends(runs):
    client, query = client_of(runs), "run=1&optimizer=adam&from=1&to=3"
    assert client.get(f"/api/overview?{query}").json()["first"] == [1, 2, 3]
    tensors = client.get(f"/api/layer?{query}&name=out").json()["tensors"]
    assert tensors[0]["stats"]["step"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("api/overview?run=2", 404, "no run 2"),
        ("api/overview?run_name=befor", 404, "'before'"),
        ("api/findings?run=-1", 404, "no run -1"),
        ("api/overview?from=1.5", 400, "whole number"),
        (f"api/overview?to={'9' * 30}", 400, "whole number"),
        ("api/overview?from=3&to=1", 400, "Swap them"),
        ("api/overview?optimizer=sgd", 404, "It has: 'adam'"),
        ("api/layer", 400, "name="),
        ("api/layer?name=hiden", 404, "hidden"),
        ("api/weights", 404, "no api/weights"),
        ("%2e%2e/server.py", 404, "no such page"),
        ("gradsight.json", 404, "no such page"),
    ],
)
def test_a_bad_request_gets_a_sentence(runs, path, status, words):
    response = client_of(runs).get(f"/{path}")
    assert response.status_code == status
    assert words in response.text


def test_it_only_reads_and_allows_only_its_own_scripts(runs):
    client = client_of(runs)
    for path in ("/", "/api/runs"):
        assert client.head(path).status_code == 200
        assert {client.request(verb, path).status_code for verb in ("POST", "PUT", "DELETE")} == {
            405
        }
    assert "script-src 'self';" in client.get("/").headers["content-security-policy"]
    assert client.get("/dom.js").headers["content-type"].startswith("text/javascript")


@pytest.mark.parametrize(
    ("host", "header", "status"),
    [
        ("127.0.0.1", "localhost:9000", 200),
        ("127.0.0.1", "[::1]:9000", 200),
        ("127.0.0.1", "other.example", 400),
        ("127.0.0.1", "localhost.other.example", 400),
        ("127.0.0.1", "192.0.2.1", 400),
        ("127.0.0.1", "", 400),
        ("Box.example", "box.example:80", 200),
        ("0.0.0.0", "192.0.2.1:6116", 200),
        ("0.0.0.0", "other.example", 400),
    ],
)
def test_a_foreign_host_header_is_refused(runs, host, header, status):
    assert client_of(runs, host).get("/api/runs", headers={"host": header}).status_code == status


def test_a_taken_port_is_avoided_unless_it_was_asked_for(runs, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr(launch, "USUAL_PORT", port)
        with launch.listen("127.0.0.1", None) as listener:
            assert listener.getsockname()[1] != port
        result = CliRunner().invoke(main, ["view", str(runs), "--port", str(port)])
    assert result.exit_code == 2
    assert "Choose another --host or --port" in result.output


def test_what_is_no_folder_is_refused(tmp_path):
    result = CliRunner().invoke(main, ["view", str(tmp_path / "x")])
    assert result.exit_code == 2
    assert "no such folder" in result.output


def test_a_new_run_joins_at_the_end_and_a_damaged_one_is_reported(tmp_path, capsys):
    write_run(tmp_path / "b", steps=1)
    client = client_of(tmp_path)
    write_run(tmp_path / "a", steps=2)
    (write_run(tmp_path / "c", steps=1) / "gradsight.json").write_text('{"format": 99}')
    assert [run["name"] for run in client.get("/api/runs").json()] == ["b", "a"]
    assert client.get("/api/overview?run_name=a").json()["first"] == [0, 1]
    assert capsys.readouterr().err.count("Upgrade gradsight") == 1


@pytest.mark.slow
def test_the_command_serves_on_loopback(runs, serve):
    url = serve(runs)
    assert url.startswith("http://127.0.0.1:")
    assert len(httpx.get(f"{url}api/runs", trust_env=False, timeout=30).json()) == 2
