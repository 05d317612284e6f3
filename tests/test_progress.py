import time

from logitproof import progress


def test_without_a_terminal_lines_come_even_while_nothing_advances(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_LINE", 0.2)
    printed = ""
    with progress.progress_bar("Running", 4) as advance, progress.progress_bar("Quantizing", None):
        advance(1)
        for _ in range(600):
            time.sleep(0.05)
            if printed := capsys.readouterr().err:
                break
    assert printed == "Running: 25%; Quantizing...\n"
