import threading
import time

import material
import numpy as np
import torch
from PIL import Image

from scoreguard import Classifier
from scoreguard.images import decoded
from scoreguard.images.ahead import ahead
from scoreguard.images.decode import Frame, decode
from scoreguard.images.image_set import ImageSet
from scoreguard.images.sources import open_images

FRAME = Frame(3, 16, 16)


def photographs(count, side=96):
    levels = np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)
    return [material.saved(Image.fromarray(each)) for each in levels]


def test_files_keep_their_order_their_labels_and_their_errors():
    files = photographs(20)
    files[3], files[7], files[11] = files[3][:20_000], photographs(1, 8)[0], b""
    batches = list(open_images(files, range(20)).batches(FRAME, 6))
    errors = [row for b in batches for row, e in zip(b.indices, b.errors, strict=True) if e]
    assert errors == [3, 11]
    assert [label for batch in batches for label in batch.labels] == list(range(20))
    pixels = np.concatenate([batch.pixels for batch in batches])
    for row in set(range(20)) - {3, 11}:
        np.testing.assert_array_equal(pixels[row], decode(files[row], FRAME))


def test_the_next_files_are_decoded_while_one_is_in_use_and_no_more_than_asked():
    begun, third = [], threading.Event()

    def work(picture):
        begun.append(picture)
        if len(begun) == 3:
            third.set()

    results = ahead(work, photographs(10), most=2)
    next(results)
    assert third.wait(30)
    results.close()
    assert len(begun) == 3


def test_a_data_set_is_read_in_the_callers_thread_alone():
    files, threads = photographs(8), set()
    images = ImageSet(8, lambda row: (threads.add(threading.get_ident()) or files[row], None))
    images.read(range(8), FRAME)
    assert threads == {threading.get_ident()}


def test_preprocessing_that_reuses_a_buffer_gives_each_image_its_own_pixels():
    buffer = np.zeros((16, 16, 3), np.float32)

    def preprocess(image):
        buffer[:] = np.asarray(image.resize((16, 16))) / 255
        time.sleep(0.002)
        return buffer

    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 4))
    model, files = Classifier(network, preprocess=preprocess), photographs(12)
    np.testing.assert_allclose(model(files), [model([each])[0] for each in files], atol=1e-5)


def test_a_job_decodes_again_only_what_it_could_not_hold(monkeypatch):
    monkeypatch.setattr(decoded, "MOST_BYTES", 4 * 768)
    files, fetched = photographs(8), []
    images = ImageSet(8, lambda row: (fetched.append(row) or files[row], None))
    held = decoded.Decoded(images, FRAME)
    for batch in images.batches(FRAME, 4):
        held.keep(batch)
    fetched.clear()
    rows = np.array([6, 1, 2, 5])
    np.testing.assert_array_equal(held[rows], [decode(files[row], FRAME) for row in rows])
    assert fetched == [6, 5]
