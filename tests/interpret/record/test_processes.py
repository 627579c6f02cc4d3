"""Killed, spread over ranks or run on Ray, a job gives the same bytes as one plain process."""

import importlib.util
import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import pt2kit
from tests import models
from tests.interpret.record.cases import contents, images

ROOT = Path(__file__).parents[3]
OPTIONS = "--select blocks.* --grad output[:,argmax] --keep 1 --shard-size 4".split()
SCRIPT = """
import os, signal
import torch
from tests.interpret.record.cases import images

class Data(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        with open("reads.txt", "a") as log:
            print(index, os.getpid(), file=log)
        if index == 22 and os.path.exists("kill"):
            os.remove("kill")
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return super().__getitem__(index)

def data():
    return Data(images(45), torch.arange(45))

def stream():
    return ((x, i) for i, x in enumerate(images(45)))
"""


@pytest.fixture
def one_thread(monkeypatch):
    """As torchrun and Ray give each process. The count can change the last bit of a sum."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def job(pt2, convnet_file, tmp_path, one_thread):
    """Records a source in this process, and gives the command line that does so again."""

    def start(source):
        Path("job.py").write_text(SCRIPT)
        command = ["capture", str(convnet_file), "--dataset", f"job.py:{source}", *OPTIONS]
        pt2(*command, "-o", "whole")
        Path("reads.txt").unlink(missing_ok=True)
        return [*command, "-o", "acts"], contents(tmp_path / "whole")

    return start


def python(*arguments):
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr


def readers(sample):
    pairs = (line.split() for line in Path("reads.txt").read_text().splitlines())
    return {process for index, process in pairs if int(index) == sample}


def record_until(moment, file, folder):
    """Dies at the given one of the moments around each batch and each step of writing a file."""
    events = itertools.count()

    def tick(*_):
        if next(events) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def ticking(function):
        def call(*args, **kwargs):
            tick()
            result = function(*args, **kwargs)
            tick()
            return result

        return call

    os.fsync, Path.touch, Path.replace = map(ticking, (os.fsync, Path.touch, Path.replace))
    options = {"select": "blocks.*", "grad_of": first_logit, "shard_size": 4, "progress": tick}
    pt2kit.record(pt2kit.load(file), images(401), folder, **options)


def first_logit(output, _):
    return output[:, 0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_twenty_kills_lose_and_double_nothing(convnet_file, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pt2kit._api.record", "torch.fx.experimental.symbolic_shapes"])

    def attempt(moment, name):
        process = context.Process(target=record_until, args=(moment, convnet_file, tmp_path / name))
        process.start()
        process.join()
        return process.exitcode

    assert attempt(None, "whole") == 0
    for moment in [3, *random.Random(0).sample(range(50), 19)]:
        assert attempt(moment, "acts") == -signal.SIGKILL
        with pytest.raises(pt2kit.Error, match="unfinished|no manifest"):
            pt2kit.open_store(tmp_path / "acts")
    assert 0 < pt2kit.open_store(tmp_path / "acts", partial=True).rows < 401
    assert attempt(None, "acts") == 0
    assert contents(tmp_path / "acts") == contents(tmp_path / "whole")
    model = models.convnet()[0]
    expected = model.blocks(model.stem(images(401)))
    assert_close(pt2kit.open_store(tmp_path / "acts")["blocks.1"][:], expected)


@pytest.mark.slow
def test_two_torchrun_ranks(job, tmp_path, monkeypatch):
    command, whole = job("data")
    # torchrun's TCP store listens on every interface, whatever its address. A file needs none.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    meeting = "--rdzv-backend=c10d --rdzv-conf=store_type=file --rdzv-endpoint=meeting"
    launch = f"torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 {meeting}"
    python("-m", *launch.split(), "-m", "pt2kit", *command)
    assert contents(tmp_path / "acts") == whole
    assert len(readers(9) | readers(13)) == 2


@pytest.mark.parametrize("source", ["data", "stream"])
def test_the_last_rank_to_end_completes_the_store(job, pt2, tmp_path, monkeypatch, source):
    command, whole = job(source)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in "201":
        assert not Path("acts").exists() or not pt2kit.open_store("acts", partial=True).complete
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", rank)
        pt2(*command)
    assert contents(tmp_path / "acts") == whole


SOCKETS = """
import ray  # It brings psutil along.
import json, os, psutil
from pt2kit._interpret.record.cluster import _connected

with _connected("local", 1):
    ray.get(ray.remote(lambda: 0).remote())
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [one for process in family for one in process.net_connections("inet")]
    hosts = [end.ip for one in sockets for end in (one.laddr, one.raddr) if end]
    scripts = [os.path.basename(word) for process in family for word in process.cmdline()]
with open("seen.json", "w") as file:
    json.dump([hosts, scripts], file)
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_a_local_ray_cluster_stays_on_loopback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python("-c", SOCKETS)
    hosts, scripts = json.loads(Path("seen.json").read_text())
    assert hosts
    assert set(hosts) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "raylet" in scripts
    assert "dashboard.py" not in scripts


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
@pytest.mark.parametrize("source", ["data", pytest.param("stream", marks=pytest.mark.exhaustive)])
def test_a_local_ray_cluster_that_loses_a_worker(job, tmp_path, source):
    command, whole = job(source)
    Path("kill").touch()
    python("-m", "pt2kit", *command, "--ray", "local", "--workers", "2")
    assert contents(tmp_path / "acts") == whole
    if source == "data":
        assert not Path("kill").exists()
        assert len(readers(22)) >= 2
