"""A notebook without a kernel."""

import linecache
import textwrap


class Notebook:
    """Runs cells and stores their source as IPython does, in `In` and `linecache`."""

    def __init__(self):
        self.names = {"__name__": "__main__", "In": []}

    def run(self, cell):
        cell, file = textwrap.dedent(cell), f"<cell {id(self)} {len(self.names['In'])}>"
        self.names["In"].append(cell)
        linecache.cache[file] = (len(cell), None, cell.splitlines(True), file)
        exec(compile(cell, file, "exec"), self.names)
        return self
