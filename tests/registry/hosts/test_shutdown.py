"""A job still reaches a remote store during and after its exit handlers, which disconnect the clients."""

from tests.registry import toy

STAGE = """
    import atexit, threading

    class StoresWhenFinalized:
        def __del__(self):
            job.file("from_finalizer", b"3")

    def store_after_return():
        threading.main_thread().join()
        job.file("from_thread", b"1")

    globals()["finalized"] = StoresWhenFinalized()
    threading.Thread(target=store_after_return).start()
    atexit.register(job.file, "from_handler", b"2")
    """


def test_files_reach_s3_from_a_thread_an_exit_handler_and_a_finalizer(lab, s3):
    lab.env |= s3.env | {"SEALBOOK_STORE": f"{s3.create_bucket()}/lab"}
    lab.ok("run", toy.write_one_stage(lab, STAGE, "timeout = 30"))
    assert sorted(lab.column("SELECT name FROM files")) == ["from_finalizer", "from_handler", "from_thread"]
    lab.ok("audit")
