"""Installs the project into a new environment outside the checkout, and uses it there.

`python -m tests.installed [--git] [--extras] [PIP OPTION ...]` tries a wheel, or with --git the
last commit. With --extras it then adds each extra in turn, and runs that extra's main job.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARCHIVE = ROOT / "tests" / "samples" / "archives" / "torch-2.13" / "cnn.pt2"
SAMPLES = """
import numpy, pt2kit
(port,) = pt2kit.load("cnn.pt2").inputs
samples = numpy.random.default_rng(0).normal(size=(8, *port.spec.shape[1:])).astype("float32")
numpy.save("samples.npy", samples)
"""
TABLE = """
import numpy, pyarrow.parquet, pt2kit
(port,) = pt2kit.load("cnn.pt2").inputs
table = pyarrow.table({port.name: numpy.load("samples.npy").tolist()})
pyarrow.parquet.write_table(table, "samples.parquet")
"""
BASE_MODEL = """
import transformers
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).save_pretrained("bert")
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "film"]
transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained("bert")
"""
ADAPTER = """
import peft, transformers
model = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained("lora")
"""
# A step is the arguments of `pt2`, or a script. Each job writes the file that follows its last -o.
PLAIN_JOBS = ["capture cnn.pt2 -o acts.safetensors", "view cnn.pt2 -o page.html", SAMPLES]
# An extra that is part of another comes first, so that none is helped by one that it lacks.
JOBS = {
    "aoti": ["lower cnn.pt2 --backend aoti -o compiled.pt2"],
    "openvino": ["lower cnn.pt2 --backend openvino -o cnn.xml"],
    "onnxruntime": ["lower cnn.pt2 --backend onnxruntime -o cnn.onnx"],
    "parquet": [TABLE, "capture cnn.pt2 --dataset samples.parquet -o table"],
    "ray": ["capture cnn.pt2 --dataset samples.npy --ray local --workers 1 -o store"],
    "hf": [BASE_MODEL, "export hf:bert -o bert.pt2", "run bert.pt2 --text film -o out.safetensors"],
    "peft": [ADAPTER, "export hf:lora -o lora.pt2"],
    "executorch": ["lower cnn.pt2 --backend executorch -o portable.pte"],
    "xnnpack": ["lower cnn.pt2 --backend xnnpack -o delegated.pte"],
    "quantize": ["edit quantize cnn.pt2 --dataset samples.npy -o int8.pt2"],
}


def run_job(steps, scripts, folder):
    for step in steps:
        if "\n" in step:
            subprocess.run([scripts / "python", "-c", step], check=True, cwd=folder)
            continue
        subprocess.run([scripts / "pt2", *step.split()], check=True, cwd=folder)
        assert (folder / step.rpartition(" -o ")[2]).stat().st_size


def main(folder, *, from_git, extras, options):
    venv.create(folder / "venv", with_pip=True)
    scripts = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
    pip = [scripts / "python", "-m", "pip", "--quiet"]
    if from_git:
        source = f"git+{ROOT.as_uri()}"
    else:
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
        source = next(folder.glob("*.whl")).as_uri()
    shutil.copy(ARCHIVE, folder)
    for extra, steps in {"": PLAIN_JOBS, **(JOBS if extras else {})}.items():
        name = f"pt2kit[{extra}]" if extra else "pt2kit"
        wanted = f"{source}#egg={name}" if from_git else f"{name} @ {source}"
        install = [*pip, "install", "--no-compile", *options, wanted]
        subprocess.run(install, check=True, cwd=ROOT)
        run_job(steps, scripts, folder)
        print(f"{name} works.", flush=True)


if __name__ == "__main__":
    words = sys.argv[1:]
    with tempfile.TemporaryDirectory() as name:
        main(
            Path(name),
            from_git="--git" in words,
            extras="--extras" in words,
            options=[word for word in words if word not in ("--git", "--extras")],
        )
