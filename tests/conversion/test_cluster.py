"""A real Dask cluster of worker processes on loopback."""

import os
import signal

import psutil
import pytest
from conversion.sources import assert_holds, convert, make_episodes, save_npzs, segment_bytes
from distributed import Client, LocalCluster, WorkerPlugin

EPISODES = make_episodes(range(10, 22))


@pytest.mark.usefixtures("small_segments")
def test_a_worker_killed_mid_run_changes_nothing(src, tmp_path):
    marker = tmp_path / "killed"

    class KillOneWorker(WorkerPlugin):
        """The first worker to finish writing a segment dies before it can say so."""

        def setup(self, worker):
            from rolloutstore.writing.new_segment import SegmentBuilder

            finish = SegmentBuilder.finish

            def finish_and_die(builder):
                staged = finish(builder)
                try:
                    marker.touch(exist_ok=False)
                except FileExistsError:
                    return staged
                return os.kill(os.getpid(), signal.SIGKILL)

            SegmentBuilder.finish = finish_and_die

    save_npzs(src, EPISODES)
    settings = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0, "silence_logs": 50}
    settings["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path / "dask", **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = [c for process in family for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        client.register_plugin(KillOneWorker())
        store = convert(src, scheduler=cluster.scheduler_address)
    assert marker.exists()
    assert_holds(store, EPISODES)
    assert segment_bytes(store) == segment_bytes(convert(src))
    assert not list((store.path / "tmp").iterdir())
