"""An existing PyTorch script as a study. adoption.diff has all that changed in train.py.

python make_images.py
sealbook run study.py --rehearse test=validation
sealbook run study.py --open
"""

from pathlib import Path

import sealbook

study = sealbook.Study("digit-images", question="Does a small CNN beat a linear model?", held_out=["test"])
study.claim("cnn_wins", score="correct", arm="cnn", versus="linear", expect="higher")


@study.data
def load(path="images"):
    paths = {split: sorted(Path(path, split).glob("*/*.png")) for split in ["train", "validation", "test"]}
    # A file is known by its content alone, so the label in its directory's name gets a column too.
    return {
        split: {"image": sealbook.Files(files), "label": [int(file.parent.name) for file in files]}
        for split, files in paths.items()
    }


grid = {"arm": ["cnn", "linear"], "seed": [1, 2, 3]}
args = ["--model={arm}", "--seed={seed}"]
train = study.script("train.py", grid=grid, args=[*args, "--checkpoint=runs/{arm}-{seed}.pt"])
study.script("train.py", name="evaluate", grid=grid, args=[*args, "--test"], needs=[train], opens=["test"])
