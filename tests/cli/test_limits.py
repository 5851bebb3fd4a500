"""`pgtasks limit`."""

from pgtasks import Limit


def test_a_limit_is_overridden_paused_and_restored(app, run_cli, read_json):
    app.task(name="job", limit=Limit("[b]api", concurrency=3))(lambda: None).enqueue()
    output = run_cli("limit", "set", " [b]api ", "--rate", 1200, "--per", "1m").output
    assert output == "Set limit '[b]api'.\n"
    run_cli("limit", "pause", "[b]api", "--duration", "10m")
    row = " ".join(run_cli("limit", "ls").output.splitlines()[1].split())
    assert row.startswith("[b]api 3 1,200 per 1m") and row.endswith("overridden")
    assert "paused until 20" in row
    assert "Reset" in run_cli("limit", "reset", "[b]api").output
    assert "Resumed" in run_cli("limit", "resume", "[b]api").output
    [info] = read_json("limit", "ls")
    assert (info["rate"], info["override"], info["paused"]) == (None, None, False)


def test_a_key_that_is_not_in_use_is_reported(run_cli):
    assert "No limits" in run_cli("limit", "ls").output
    assert "No task uses it" in run_cli("limit", "pause", "typo").output
    assert "has no override" in run_cli("limit", "reset", "typo").output
    assert "is not paused" in run_cli("limit", "resume", "other").output
    assert "--concurrency" in run_cli("limit", "set", "typo", code=2).output


def test_the_list_is_paged(app, run_cli, read_json):
    for key in ("a 1", "a 2", "b"):
        app.inspector.pause_limit(key)
    assert "--cursor 'a 2'" in run_cli("limit", "ls", "--limit", 1).stderr
    assert [info["key"] for info in read_json("limit", "ls", "a", "--cursor", "a 2")] == ["a 2"]
