import shutil

import numpy as np
import pytest

from studio import paths
from studio.config import DataConfig
from studio.data import cache
from studio.engine.text.corpus import prepare
from studio.engine.text.encoder import Encoder
from studio.errors import Cancelled, StudioError
from studio.events import Log, Monitor, Progress
from tests import tiny


@pytest.fixture
def events():
    return []


@pytest.fixture
def prepared(events):
    def prepared(path, limit=512, pairs=False, seed=0, tokenizer=None, **settings):
        config = DataConfig(path=path, **settings)
        encoder = Encoder(tokenizer or tiny.tokenizer(), limit, config.train_on)
        return prepare(config, encoder, Monitor(events.append), pairs=pairs, seed=seed)

    return prepared


def plain(items):
    return [[(side.ids.tolist(), side.trained.tolist()) for side in item] for item in items]


def prompts(corpus):
    return [corpus.example(index).messages[0]["content"] for index in range(len(corpus))]


def logged(events):
    return " ".join(event.text for event in events if isinstance(event, Log))


@pytest.mark.parametrize(("rows", "pairs"), [(tiny.questions(), False), (tiny.pairs(), True)])
@pytest.mark.parametrize("train_on", ["answers", "all"])
@pytest.mark.parametrize("limit", [512, 24])
def test_cached_items_equal_freshly_encoded_ones(write, read, prepared, rows, pairs, train_on, limit):
    path = write(rows)
    corpus = prepared(path, limit, pairs, validation_split=0, train_on=train_on).train
    encoder = Encoder(tiny.tokenizer(), limit, train_on)
    expected = [item for example in read(path) for item in encoder.encode(example)]
    assert plain(corpus) == plain(expected)
    assert corpus.lengths.tolist() == [sum(map(len, item)) for item in expected]


def test_pairs_train_their_chosen_answers_by_example_and_nothing_else_passes_for_pairs(write, prepared):
    questions = write(tiny.questions(), "questions.jsonl")
    assert plain(prepared(write(tiny.pairs()), validation_split=0).train) == plain(
        prepared(questions, validation_split=0).train
    )
    with pytest.raises(StudioError, match="needs a chosen and a rejected answer"):
        prepared(questions, pairs=True)


def test_rows_whose_answer_is_cut_off_are_counted_and_left_out(write, prepared, events):
    path = write([{"prompt": "z" * 80, "completion": "A"}, {"prompt": "Q", "completion": "A"}])
    assert prompts(prepared(path, 40).train) == ["Q"]
    assert "Left out: 1 row with the whole answer past the limit of 40 tokens (line 1)" in logged(events)
    with pytest.raises(StudioError, match="cuts off the whole answer") as refusal:
        prepared(path, 4)
    assert refusal.value.field == "data.max_length"


def test_a_row_that_the_template_refuses_is_left_out(write, prepared, events):
    strict = tiny.tokenizer(
        "{% if messages[0].content == 'No' %}{{ raise_exception('Not so') }}{% endif %}" + tiny.CHATML
    )
    path = write([{"prompt": prompt, "completion": "A"} for prompt in ("Yes", "No")])
    assert prompts(prepared(path, tokenizer=strict).train) == ["Yes"]
    assert "refused by the model's chat template (line 2)" in logged(events)


def test_the_split_of_a_sorted_file_with_duplicates_is_shuffled_and_leak_free(write, prepared):
    rows = [{"prompt": f"Box {n}?", "completion": f"label {n // 50}"} for n in range(200)]
    rows += rows[::2] + [{"prompt": f"box  {n}?", "completion": "another"} for n in range(0, 200, 3)]
    path = write(rows)
    split = prepared(path, validation_split=0.2)
    train, held = ({" ".join(p.lower().split()) for p in prompts(c)} for c in (split.train, split.validation))
    assert not train & held
    assert len(split.train) + len(split.validation) == len(rows)
    assert len(split.validation) == pytest.approx(0.2 * len(rows), abs=3)
    assert {int(prompt[4:-1]) // 50 for prompt in held} == {0, 1, 2, 3}
    assert prompts(prepared(path, validation_split=0.2).validation) == prompts(split.validation)
    assert set(prompts(prepared(path, validation_split=0.2, seed=1).validation)) != set(
        prompts(split.validation)
    )


def test_one_prompt_for_all_can_still_be_split(write, prepared):
    split = prepared(
        write([{"prompt": "A poem", "completion": f"Poem {n}"} for n in range(20)]), validation_split=0.2
    )
    assert (len(split.train), len(split.validation)) == (16, 4)


@pytest.mark.parametrize(("count", "share"), [(1, 0.05), (1, 0.9), (5, 0.05)])
def test_a_few_rows_train_without_validation(write, prepared, events, count, share):
    split = prepared(write(tiny.questions(count)), validation_split=share)
    assert (len(split.train), split.validation) == (count, None)
    assert "Validation is off" in logged(events)


def test_overlap_with_a_validation_file_is_told_and_can_be_left_out(write, prepared, events):
    path, held = write(tiny.questions(10)), write(tiny.questions(3), "held.jsonl")
    assert len(prepared(path, validation_path=held).train) == 10
    assert "3 rows with a prompt that is also in the validation file" in logged(events)
    split = prepared(path, validation_path=held, leave_out=["overlap"])
    assert (len(split.train), len(split.validation)) == (7, 3)


def test_a_text_file_is_one_stream_of_full_windows_and_rows_stay_apart(write, prepared):
    tokenizer = tiny.tokenizer()
    text = "\n\n".join(f"It is box {n}." for n in range(900))
    corpus = prepared(write(text, "book.txt"), 100, validation_split=0).train
    assert len(corpus.dataset) > 3
    assert set(corpus.lengths[:-1]) == {100}
    assert tokenizer.decode(np.concatenate([tokens.ids for (tokens,) in corpus])) == text + "<|im_end|>"
    assert all(tokens.trained[1:].all() for (tokens,) in corpus)
    rows = prepared(write([{"text": "One"}, {"text": "Two"}]), 100).train
    assert [tokenizer.decode(tokens.ids) for (tokens,) in rows] == ["One<|im_end|>", "Two<|im_end|>"]
    single = prepared(write([{"text": text}]), 100, validation_split=0.1)
    assert len(single.validation) == round(0.1 * (len(single.train) + len(single.validation)))


def test_a_second_run_reads_nothing_again_until_the_file_or_tokenizer_changes(write, prepared, events):
    def stages(**settings):
        events.clear()
        prepared(path, **settings)
        return {event.label for event in events if isinstance(event, Progress)}

    path = write(tiny.questions())
    assert stages() == {"Reading the data", "Tokenizing"}
    assert stages(limit=30, seed=3, train_on="all") == set()
    assert stages(tokenizer=tiny.tokenizer("Note" + tiny.CHATML)) == {"Tokenizing"}
    write(tiny.questions()[::-1])
    assert stages() == {"Reading the data", "Tokenizing"}


def test_the_fingerprint_follows_the_contents_and_not_the_path(write, prepared, tmp_path):
    path = write(tiny.questions())
    original = prepared(path).fingerprint
    assert prepared(str(shutil.copy(path, tmp_path / "moved.json"))).fingerprint == original
    assert (
        prepared(write([*tiny.questions(23), {"prompt": "New", "completion": "A"}])).fingerprint != original
    )


@pytest.mark.parametrize("stage", ["Reading the data", "Tokenizing"])
def test_cancelling_leaves_no_half_built_cache(write, prepared, stage):
    path = write([{"prompt": f"Q{n}", "completion": "z" * 500} for n in range(600)])
    monitor = Monitor(lambda event: event.label == stage and monitor.cancel())
    with pytest.raises(Cancelled):
        prepare(DataConfig(path=path), Encoder(tiny.tokenizer(), 512), monitor, pairs=False, seed=0)
    assert len([entry for entry in (paths.cache_dir() / "data").iterdir() if entry.is_dir()]) == (
        stage == "Tokenizing"
    )
    assert len(prepared(path, validation_split=0).train) == 600


def test_the_cache_drops_its_least_recently_used_folders(monkeypatch):
    def build(name):
        return cache.cached(name, lambda folder: (folder / "file").write_bytes(bytes(1000)), Monitor())

    monkeypatch.setattr(cache, "MAX_BYTES", 1500)
    old, newer = build("old"), build("newer")
    for age, folder in ((2, old), (3, newer)):
        cache.os.utime(folder, (age, age))
    build("newest")
    assert (old.exists(), newer.exists()) == (False, True)
