import re
import runpy


def test_the_example_learns_where_to_look(request, monkeypatch, capsys, on_cpu):
    monkeypatch.setattr("sys.argv", ["train_flex.py", "--steps=60", "--length=160"])
    runpy.run_path(str(request.config.rootpath / "examples/train_flex.py"), run_name="__main__")
    output = capsys.readouterr().out
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 4 and losses[-1] < losses[0] / 2
    distances = [int(each) for each in output.rpartition(":")[2].split()]
    assert [distance % 5 for distance in distances] == [4] * 4
