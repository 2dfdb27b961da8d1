import shutil
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import trainer
from torch import nn

import canter
from canter import images


def picture(shade):
    rows, columns = np.mgrid[:16, :24]
    return Image.fromarray((shade + 3 * rows + columns).astype(np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_classes(folder, names=("ant", "bee", "émeu")):
    for name in names:
        for at in range(4):
            save(picture(at + 80 * ("ant", "bee", "émeu").index(name)), folder / name / f"{at}.png")
    return folder


def test_a_folder_as_people_keep_it_gives_the_clean_ones_rows(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    kinds = {
        "0.PNG": lambda image: image,
        "1.gif": lambda image: image.convert("P"),
        "2.png": lambda image: image.convert("RGBA"),
        "3.TIF": lambda image: image.convert("RGB").convert("CMYK"),
        "4.png": lambda image: Image.fromarray(np.asarray(image, np.uint16) * 257),
        "5.webp": lambda image: image.transpose(Image.ROTATE_90),
        "more/6.jpg": lambda image: image.convert("LA"),
    }
    for name in ("ant", "émeu"):
        kept = tmp_path / "kept" / unicodedata.normalize("NFD", name)
        for at, (file, convert) in enumerate(kinds.items()):
            save(picture(9 * at + len(name)).convert("RGB"), tmp_path / f"clean/{name}/{at}.png")
            options = {5: {"exif": turned, "lossless": True}, 6: {"format": "PNG"}}.get(at, {})
            save(convert(picture(9 * at + len(name))), kept / file, **options)
        for stray in ("._0.png", "Thumbs.db", "labels.csv", "../notes.txt"):
            (kept / stray).write_text("no image")
        (kept / "more/loop").symlink_to(kept)
    for stray in (".ipynb_checkpoints/0.png", "__MACOSX/0.png", "cover.png"):
        save(picture(0), tmp_path / "kept" / stray)
    (tmp_path / "kept/empty").mkdir()
    clean, kept = (images.from_folder(tmp_path / each, (8, 12)) for each in ("clean", "kept"))
    assert clean.classes == kept.classes == ["ant", "émeu"] and clean[0][0].shape == (3, 8, 12)
    torch.testing.assert_close(list(kept), list(clean), rtol=0, atol=0)


def test_a_table_and_a_folder_without_labels(tmp_path):
    folder = images.from_folder(write_classes(tmp_path), 8, mode="L", crop=True)
    table = pd.DataFrame({"file": ["bee/1.png", "ant/0.png"], "label": [10, 9]})
    rows = images.from_table(table.file, table.label, 8, root=tmp_path, mode="L", crop=True)
    assert rows.classes == ["9", "10"] and rows[0][0].equal(folder[5][0]) and rows.targets == [1, 0]
    assert canter.Trainer(nn.Identity()).predict(images.from_folder(tmp_path / "bee", 8)).shape == (4, 3, 8, 8)
    with pytest.raises(ValueError, match="row 1 is nan"):
        images.from_table(table.file, [1, np.nan], 8)


def classifier(**options):
    model, metrics = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), {"c": canter.metrics.ConfusionMatrix()}
    return trainer(model, preprocess=lambda x: x / 255 - 0.5, metrics=metrics, **options)


def test_validation_that_lacks_a_class_keeps_the_numbering(tmp_path):
    train = canter.Batches(images.from_folder(write_classes(tmp_path / "train"), 8), 4, cache=True)
    val = images.from_folder(write_classes(tmp_path / "val", ["ant", "émeu"]), 8)
    history = classifier(run_dir=tmp_path / "run").fit(train, canter.Batches(val, 4, cache=True), epochs=3)
    later = classifier(run_dir=tmp_path / "run")
    later.load_best()
    for table in (history.tables["val/c"], later.evaluate(val).tables["c"]):
        assert table.names == ["ant", "bee", "émeu"] and table.support == [4, 0, 4]
    with pytest.raises(ValueError, match=r"classes=train\.classes"):
        later.evaluate(torch.utils.data.DataLoader(val))
    shutil.move(tmp_path / "val/ant", tmp_path / "val/wasp")
    with pytest.raises(ValueError, match="'wasp'"):
        later.evaluate(images.from_folder(tmp_path / "val", 8))


def test_numbers_are_kept_in_a_later_fit_and_are_not_guessed_without_one(tmp_path):
    train = images.from_folder(write_classes(tmp_path / "train"), 8)
    some, fitted = images.from_folder(write_classes(tmp_path / "some", ["ant", "émeu"]), 8), classifier()
    with pytest.raises(ValueError, match="scores 3 classes, but these images have 2"):
        fitted.evaluate(some)
    named = images.from_folder(tmp_path / "some", 8, classes=train.classes)
    assert fitted.evaluate(named).tables["c"].support == [4, 0, 4]
    fitted.fit(train, epochs=1, batch_size=4)
    assert fitted.fit(some, some, epochs=2, batch_size=4).tables["val/c"].support == [4, 0, 4]


def test_broken_files_get_one_error_or_are_skipped(tmp_path, monkeypatch):
    write_classes(tmp_path)
    (tmp_path / "ant/1.png").write_bytes((tmp_path / "ant/1.png").read_bytes()[:48])
    (tmp_path / "bee/2.png").write_text("<html>")
    save(Image.new("L", (40, 40)), tmp_path / "bee/3.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    fitted = classifier()
    with pytest.raises(ValueError, match=r"(?s)3 of 12 .*ant/1.png.*bee/2.png.*bee/3.png: it has over 1,000 pixels"):
        fitted.fit(canter.Batches(images.from_folder(tmp_path, 8), 4, cache=True), epochs=1)
    (tmp_path / "ant/0.png").write_bytes(b"")
    with pytest.raises(ValueError, match=r"(?s)4 of 12 .*it is empty"):
        images.from_folder(tmp_path, 8)
    rest = images.from_folder(tmp_path, 8, skip_broken=True)
    assert fitted.step == 0 and len(rest.skipped) == 4 and [label for _, label in rest] == [0, 0, 1, 1, 2, 2, 2, 2]


def test_a_changed_file_rebuilds_a_cache_on_disk(tmp_path):
    def first_pixels():
        data = canter.Batches(images.from_folder(tmp_path / "data", (16, 24)), 4, cache=tmp_path / "data/.cache")
        return canter.Trainer(nn.Identity(), progress=False).predict(data)[:3, 0, 0, 0].tolist()

    write_classes(tmp_path / "data")
    assert first_pixels() == [0, 1, 2]
    filled = (tmp_path / "data/.cache/index.jsonl").stat().st_mtime_ns
    assert first_pixels() == [0, 1, 2] and (tmp_path / "data/.cache/index.jsonl").stat().st_mtime_ns == filled
    save(picture(50), tmp_path / "data/ant/1.png")
    assert first_pixels() == [0, 50, 2]


def test_pictures_of_a_batch_and_of_the_mistakes(tmp_path):
    rows, fitted = images.from_folder(write_classes(tmp_path / "data"), 8), classifier()
    data = canter.Batches(rows, 5, augment=images.Flip())
    images.save_batch(fitted, data, tmp_path / "batch.png", count=6)
    worst = images.save_mistakes(fitted, data, tmp_path / "new/mistakes.png", count=3)
    losses = nn.functional.cross_entropy(fitted.predict(data), torch.tensor(rows.targets), reduction="none")
    assert worst == losses.topk(3).indices.tolist()
    later = canter.Batches(rows, 5, subset=range(6, len(rows)))
    assert images.save_mistakes(fitted, later, tmp_path / "later.png", 2) == (losses[6:].topk(2).indices + 6).tolist()
    assert Image.open(tmp_path / "batch.png").width == 2 * Image.open(tmp_path / "new/mistakes.png").width


def test_loose_images_are_not_dropped_for_a_few_in_a_subfolder(tmp_path):
    for name in ("0.png", "1.png", "thumbnails/0.png"):
        save(picture(0), tmp_path / name)
    with pytest.raises(ValueError, match="2 images of its own and 1 in subfolders"):
        images.from_folder(tmp_path, 8)


def test_joined_folders_number_their_classes_alike(tmp_path):
    every = images.from_folder(write_classes(tmp_path / "every"), 4)
    some = images.from_folder(write_classes(tmp_path / "some", ["émeu"]), 4)
    seen, model = [], nn.Linear(1, 1)
    note = canter.Objective(lambda model, batch: seen.extend(batch[1].tolist()) or model.weight.sum())
    trainer(model, note).fit(some + every, some + some, epochs=1, batch_size=4, shuffle=False)
    assert seen == [2] * 4 + every.targets + [2] * 8
