def test_weights_are_set_listed_and_reset(run_cli, read_json):
    run_cli("weight", "set", "acme", 3)
    run_cli("weight", "set", "[red]trial", 0.5)
    assert read_json("weight", "ls") == {"acme": 3, "[red]trial": 0.5}
    assert "[red]trial" in run_cli("weight", "ls").output
    assert "from 0.001 to 1000" in run_cli("weight", "set", "acme", 0, code=1).output

    run_cli("weight", "reset", "acme", "[red]trial")
    assert "Every fair key has weight 1" in run_cli("weight", "ls").output


def test_tasks_are_enqueued_and_found_by_fair_key(run_cli, read_json):
    [task] = read_json("task", "enqueue", "job", "--fair-key", "acme")
    run_cli("task", "enqueue", "job")

    assert [row["id"] for row in read_json("task", "ls", "--fair-key", "acme")] == [task["id"]]
    assert "acme" in run_cli("task", "show", task["id"]).output
