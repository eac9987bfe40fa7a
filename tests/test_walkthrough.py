"""`run_manual_page` must fail on a page that is wrong, or that has a block which nothing runs."""

import os

import pytest

from tests.walkthrough import Shell, run_manual_page

PAGE = """
```sh
mkdir work && cd work
export WHO=reader
```

Save this as `a.txt`:

```text
one
two
```

Then edit `a.txt`:

```diff
 one
-two
+three
```

```console
$ cat a.txt    # as edited
one
three
$ echo hello $WHO, 0123456789abcdef and more
hello reader, fedcba9876543210 ...
```

No block has `cd work` or `make lint` as a command, but one has `export WHO=reader`.
"""


def test_a_page_runs_in_one_shell_and_commands_that_it_only_mentions_are_returned(tmp_path):
    assert run_manual_page(PAGE, Shell(tmp_path, os.environ)) == {"cd work", "make lint"}
    assert (tmp_path / "work" / "a.txt").read_text() == "one\nthree\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("```sh", "```bash", "Nothing runs"),
        ("```sh", "```", "Nothing runs"),
        ("```sh", "```console", "Nothing runs"),
        ("Save this as", "Here is", "Nothing runs"),
        ("Then edit", "    indented code\n\nThen edit", "Nothing runs"),
        ("-two", "-four", "must have these lines"),
        ("cat a.txt", "cat b.txt", "exited with 1"),
        ("one\nthree", "Refused: no", "exited with 0"),
        ("one\nthree", "one\ntwo", "prints something else"),
        ("one\nthree", "three", "prints something else"),
    ],
)
def test_an_error_in_a_page_is_detected(tmp_path, old, new, message):
    with pytest.raises(AssertionError, match=message):
        run_manual_page(PAGE.replace(old, new), Shell(tmp_path, os.environ))
