"""Escaping, progress bars and pipes."""

import json
import os
import pty
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cli_fixtures import read_csv, write_image


def test_name_closed_pipe_exits_silently(start_process, many_images):
    process = start_process("name", "m", "in")
    assert process.stdout.readline().startswith("label")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 1)


def test_progress_bar_on_terminal_stays_out_of_stdout(start_process, many_images):
    master, slave = pty.openpty()
    process = start_process(
        "name", "m", "in", "--json", stderr=slave, env={**os.environ, "TERM": "xterm"}
    )
    os.close(slave)
    assert select.select([master], [], [], 30)[0]  # the run blocks on its unread stdout
    output = b""
    with ThreadPoolExecutor(1) as pool, os.fdopen(master, "rb", 0) as terminal:
        results = pool.submit(process.stdout.read)
        with suppress(OSError):  # Linux raises EIO when the other end closes
            while chunk := terminal.read(4096):
                output += chunk
    assert b"Naming" in output
    assert len(json.loads(results.result())) == 150


def test_name_special_file_names_are_escaped(run_cli):
    names = ["=1+1.png", "@SUM(A1).png", "+x.png", " =2.png", "[red]é[|red].png", "\x1b[2Ja\nb.png"]
    names += [f"{'long ' * 45}.png", os.fsdecode(b"latin\xe9.png")]
    for name in names:
        write_image(name)
    table = run_cli("name", "m", *names).stdout
    assert len(table.splitlines()) == 1 + len(names)
    assert "\x1b" not in table
    assert names[4] in table
    assert names[6] in table
    assert [
        row["file"] for row in run_cli("name", "m", *names, "--json", "-o", "n.csv").json
    ] == names
    cells = [row["file"] for row in read_csv("n.csv")]
    assert cells[:7] == [*(f"'{name}" for name in names[:4]), *names[4:7]]
