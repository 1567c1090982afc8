"""TensorFlow Datasets' own builders, given small files in place of their downloads."""

import json
from importlib.util import find_spec

import pytest
import tensorflow_datasets as tfds
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorflow_datasets.core import file_adapters
from tensorflow_datasets.datasets.squad.squad_dataset_builder import Builder as Squad
from tensorflow_datasets.text.glue import Glue

import bertjax as bj
from tests.helpers import WORDS, command, finish, lively_bert, read_examples, texts

ARTICLES = [f"_START_ARTICLE_\nTitle\n_START_PARAGRAPH_\nÉ {word}._NEWLINE_It ends." for word in WORDS]
FORMATS = "tfrecord", "array_record", "parquet"


class Articles(tfds.core.GeneratorBasedBuilder):
    """Wiki-40B's records. Its own builder needs Beam."""

    VERSION = tfds.core.Version("1.3.0")

    def _info(self):
        features = {"wikidata_id": tfds.features.Text(), "text": tfds.features.Text()}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {"train": self._generate_examples(0, 18), "validation": self._generate_examples(18, 20)}

    def _generate_examples(self, first, last):
        return ((n, {"wikidata_id": f"Q{n}", "text": ARTICLES[n]}) for n in range(first, last))


@pytest.fixture
def build(tmp_path, monkeypatch):
    def write_tfrecord(path, examples):
        """TFDS needs TensorFlow to write one."""
        with open(path, "wb") as file:
            for _, example in examples:
                RecordWriter(file).write(example)

    def build(builder, file_format="array_record", downloads=None, **options):
        if downloads:
            monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: downloads)
        built = builder(data_dir=tmp_path / "tfds", file_format=file_format, **options)
        config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
        built.download_and_prepare(download_config=config)
        return built.data_path

    assert not find_spec("tensorflow")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    monkeypatch.setattr(file_adapters.TfRecordFileAdapter, "write_examples", write_tfrecord)
    return build


@pytest.mark.parametrize("file_format", FORMATS)
def test_each_record_is_a_document_and_damage_is_named(build, tmp_path, file_format):
    folder = build(Articles, file_format)
    corpus = bj.prepare("tfds:articles", valid="tfds:articles", out=tmp_path / "whole")
    expected = [f"é {word}. it ends." for word in WORDS]
    assert (sorted(texts(corpus)), sorted(texts(corpus, corpus.valid))) == (expected[:18], expected[18:])
    some = bj.prepare(
        "tfds:articles:1.3.0:train[7:12]", valid="tfds:articles:validation", out=tmp_path / "some"
    )
    assert texts(some) == texts(corpus)[7:12]

    shard = next(folder.glob("*-train.*-00000-of-00002"))
    shard.write_bytes(shard.read_bytes()[:200])
    with pytest.raises(bj.UsageError, match=shard.name):
        bj.prepare("tfds:articles", out=tmp_path / "damaged")


def test_the_command_line_and_its_workers_read_a_dataset(build, tmp_path):
    build(Articles)
    finish(command("prepare", "tfds:articles:train+validation", "--workers", 2, "--out", tmp_path / "out"))
    corpus = bj.Corpus(tmp_path / "out")
    assert sorted(texts(corpus) + texts(corpus, corpus.valid)) == [f"é {word}. it ends." for word in WORDS]


def test_a_missing_dataset_or_split_is_named(build, tmp_path):
    build(Articles)
    for name, message in (
        ("tfds:wiki40b/ja", "TFDS_DATA_DIR"),
        ("tfds:articles:test", "It has train, validation"),
    ):
        with pytest.raises(bj.UsageError, match=message):
            bj.prepare(name, out=tmp_path / "out")


def test_glue_is_fine_tuned_on_with_its_label_names(build, tmp_path):
    (folder := tmp_path / "download/SST-2").mkdir(parents=True)
    for name, words in ("train", WORDS[:16]), ("dev", WORDS[16:]), ("test", WORDS[:2]):
        rows = "".join(f"{word}\t{n % 2}\n" for n, word in enumerate(words))
        (folder / f"{name}.tsv").write_text("sentence\tlabel\n" + rows)
    build(Glue, "tfrecord", folder.parent, config="sst2")
    name = "tfds:glue/sst2"
    found = {example.texts[0]: example.label for example in read_examples("sst2", name)}
    assert found == {word: ("negative", "positive")[n % 2] for n, word in enumerate(WORDS[:16])}
    tuned = bj.finetune(lively_bert(), task="sst2", train=name, dev=name, out=tmp_path / "run", max_len=16)
    assert (tuned.summary["train_examples"], tuned.summary["dev_examples"]) == (16, 4)
    assert tuned.task.labels == ("negative", "positive") and bj.evaluate(tuned, name)["examples"] == 4


@pytest.mark.parametrize("version", ["v1.1", "v2.0"])
def test_squad_gives_the_examples_of_its_json(build, tmp_path, version):
    answers = [
        [{"text": "café", "answer_start": 6}],
        [{"text": "In", "answer_start": 0}] * (version == "v1.1"),
    ]
    questions = [
        {"id": f"q{n}", "question": "Where?", "answers": answer, "is_impossible": not answer}
        for n, answer in enumerate(answers)
    ]
    article = {"title": "A", "paragraphs": [{"context": "In an café.", "qas": questions}]}
    (file := tmp_path / "squad.json").write_text(json.dumps({"data": [article]}))
    build(Squad, "parquet", {"train": file, "dev": file}, config=version)
    ours, expected = (read_examples("squad", source) for source in (f"tfds:squad/{version}", file))
    assert sorted(example[1:] for example in ours) == sorted(example[1:] for example in expected)
