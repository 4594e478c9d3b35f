import numpy as np
import pytest
import tensorflow as tf

from layerwise.api.errors import InputError
from tests.recipe.jobs import everything, load

RECORDS = {"format": "tfrecord", "path": "."}


def feature(value):
    if isinstance(value, bytes):
        return tf.train.Feature(bytes_list={"value": [value]})
    kind = "float_list" if np.asarray(value).dtype.kind == "f" else "int64_list"
    return tf.train.Feature(**{kind: {"value": np.ravel(value).tolist()}})


def write(path, examples, options=None):
    with tf.io.TFRecordWriter(str(path), options) as writer:
        for example in examples:
            features = {key: feature(value) for key, value in example.items()}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())


def pixels(number):
    return np.full((2, 2, 1), number, np.uint8)


@pytest.mark.parametrize("options", [None, "GZIP"])
@pytest.mark.parametrize(
    "inputs",
    [
        lambda n: {
            "image/encoded": tf.io.encode_png(pixels(n)).numpy(),
            "image/filename": b"a.png",
            "boxes": [0.5] * n,
        },
        lambda n: {"image_raw": pixels(n).tobytes(), "height": 2},
        lambda n: {"x": tf.io.serialize_tensor(pixels(n)).numpy()},
        lambda n: {"x": pixels(n) / 255},
        lambda n: dict.fromkeys("abcd", n / 255),
    ],
    ids=["image", "bytes", "tensor", "floats", "columns"],
)
def test_shards_give_each_example_once(tmp_path, inputs, options):
    for name, numbers in (
        ("train-00000-of-00002", range(5)),
        ("train-00001-of-00002", range(5, 12)),
        ("val.tfrecord", [3]),
    ):
        write(tmp_path / name, [{**inputs(number), "label": number % 3} for number in numbers], options)
    workload = load(tmp_path, data=RECORDS)
    values, labels, _ = everything(workload.train)
    numbers = np.rint(values * 255).astype(int)
    assert sorted(numbers.tolist()) == [[number] * 4 for number in range(12)]
    assert (labels.tolist(), workload.validation.examples) == ((numbers[:, 0] % 3).tolist(), 1)


def test_text_labels_become_class_names(tmp_path):
    write(tmp_path / "a.tfrecord", [{"x": [1.0, 2.0], "kind": kind, "w": 0.5} for kind in (b"dog", b"cat", b"dog")])
    data = {"format": "tfrecord", "path": "*.tfrecord", "label": "kind", "sampleWeight": "w", "validationFraction": 0}
    workload = load(tmp_path, data=data, shuffle=False)
    _, labels, weights = everything(workload.train)
    assert (labels.tolist(), weights.tolist()) == ([1, 0, 1], [0.5] * 3)
    assert workload.export.describe().classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("last", "damage", "message"),
    [
        ({"label": 1}, bytes, r"record 1 .*'x' is missing"),
        ({"x": [1.0], "label": 1}, bytes, r"record 1 .*\(1,\), but float32 \(2,\)"),
        ({"x": [1.0, 2.0], "label": 1}, lambda content: content[:-3], "cut short in record 1"),
        ({"x": [1.0, 2.0], "label": 1}, lambda content: content[:-1] + b"!", "record 1 .*is damaged"),
    ],
)
def test_a_bad_record_is_named(tmp_path, last, damage, message):
    write(path := tmp_path / "a.tfrecord", [{"x": [1.0, 2.0], "label": 0}, last])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=rf"a\.tfrecord.*{message}"):
        everything(load(tmp_path, data={**RECORDS, "validationFraction": 0}).train)
