import json
import threading

import pytest
from PySide6.QtCore import Qt

from studio import jobs
from studio.config.chat import ChatConfig, SamplingConfig
from studio.events import Text
from studio.gui.chat.view import ChatView
from studio.jobs import feedback
from studio.results.evaluation import Answer
from tests import templates, tiny
from tests.router import SYSTEM
from tests.templates import ARGUMENTS, TOOLS, calling

MARKUP = "<b>bold</b> <img src=x> &amp;"


@pytest.fixture
def view(qtbot, worker, tiny_model):
    view = ChatView(worker)
    qtbot.addWidget(view)
    view.resize(1060, 720)
    view.show()
    view.open_source(str(tiny_model))
    view.sampling.set_values({"temperature": 0, "max_tokens": 8})
    return view


@pytest.fixture
def ask(qtbot, view, settle):
    def ask(text, wait=True):
        qtbot.keyClicks(view.composer, text)
        qtbot.keyClick(view.composer, Qt.Key.Key_Return)
        if wait:
            settle()

    return ask


def test_a_conversation_carries_the_system_prompt_and_earlier_turns(view, ask, tiny_model):
    view.system.setPlainText("Be brief")
    ask("One")
    ask("Two")
    first, second = view.turns
    assert [(m["role"], m["content"]) for m in second.prompt] == [
        ("system", "Be brief"),
        ("user", "One"),
        ("assistant", first.cards[0].text),
        ("user", "Two"),
    ]
    with jobs.Chat(ChatConfig(sources=[str(tiny_model)])) as chat:
        (expected,) = chat.reply(second.prompt, SamplingConfig(temperature=0, max_tokens=8))
    assert second.cards[0].text == expected.text.strip()
    view.new_button.click()
    assert not view.turns
    assert view.empty.isVisible()


def test_an_answer_streams_as_text_and_stop_keeps_it(qtbot, view, ask, settle, monkeypatch):
    def reply(self, messages, sampling, monitor, tools):
        monitor.emit(Text(MARKUP))
        assert monitor._cancelled.wait(60)
        return (Answer(MARKUP, 9, "cut"),)

    monkeypatch.setattr(jobs.Chat, "reply", reply)
    ask("One", wait=False)
    card = view.turns[0].cards[0]
    qtbot.waitUntil(lambda: card.box.text() == MARKUP, timeout=60_000)
    assert not view.send_button.isVisible()
    view.stop_button.click()
    settle()
    assert (card.box.text(), card.note.text()) == (MARKUP, "9 tokens, stopped")
    assert view.send_button.isVisible()


def test_stop_takes_back_a_question_that_waits_behind_other_work(view, ask, worker, settle):
    finished = threading.Event()
    worker.submit(lambda _: finished.wait(60))
    ask("One", wait=False)
    view.stop_button.click()
    assert (view.turns, view.composer.toPlainText()) == ([], "One")
    finished.set()
    settle()


def test_picking_and_correcting_make_rows_that_the_wizard_opens(qtbot, view, ask, tiny_model, tmp_path):
    preferences = feedback.Collection.of("preference", str(tiny_model))
    corrections = feedback.Collection.of("correction", str(tiny_model))
    view.compare.click()
    view.other.choose(tiny.save(tmp_path / "other", seed=1))
    ask("One")
    left, right = view.turns[0].cards
    left.better.click()
    right.better.click()  # A change of mind replaces the row.
    row = json.loads(preferences.path.read_bytes())
    assert (row["chosen"][0]["content"], row["rejected"][0]["content"]) == (right.text, left.text)

    ask("Two")
    assert view.turns[1].prompt[1]["content"] == right.text
    card = view.turns[1].cards[0]
    card.correct.click()
    card.box.clear()
    card.save.click()
    assert "empty" in view.banner.text()
    qtbot.keyClicks(card.box, "It is red.")
    card.save.click()
    assert json.loads(corrections.path.read_bytes())["messages"][-1]["content"] == "It is red."

    qtbot.waitUntil(lambda: len(view.saved_panel.train_buttons) == 2)
    for kept, objective in ((preferences, "dpo"), (corrections, "sft")):
        with qtbot.waitSignal(view.train_requested) as signal:
            view.saved_panel.train_buttons[kept].click()
        config = signal.args[0]
        assert (config.model, config.data.path, config.objective.kind) == (
            str(tiny_model),
            str(kept.path),
            objective,
        )

    view.saved_button.click()
    view.saved_panel.table.selectRow(1)
    view.saved_panel.delete_button.click()
    assert (preferences.count(), corrections.count()) == (1, 0)
    qtbot.waitUntil(lambda: view.saved_button.text().strip() == "1 saved")
    view.source.choose(tmp_path / "other")
    assert not view.saved_button.isVisible() and not view.saved_panel.isVisible()


def test_a_run_brings_its_system_prompt_and_temperature_until_the_user_changes_them(
    view, ask, router, tiny_model
):
    temperature = view.sampling.editor("temperature")
    view.sampling.set_values({"temperature": 0.7, "max_tokens": 12})
    view.open_source(str(router))
    assert (view.system.toPlainText(), temperature.text()) == (SYSTEM, "0")
    ask("Ticket: box 1 is green")
    assert (view.turns[0].prompt[0]["content"], view.turns[0].cards[0].text) == (SYSTEM, "007")
    view.open_source(str(tiny_model))
    assert (view.system.toPlainText(), temperature.text()) == ("", "0.7")
    view.system.setPlainText("Mine")
    temperature.setText("1.5")
    view.open_source(str(router))
    assert (view.system.toPlainText(), temperature.text()) == ("Mine", "1.5")


def test_a_failure_says_why_and_keeps_the_question(view, ask, tiny_model):
    view.source.choose("./missing")
    ask("One")
    assert "There is no model at ./missing" in view.banner.text()
    assert (view.turns, view.composer.toPlainText()) == ([], "One")

    view.source.choose(tiny_model)
    view.sampling.editor("temperature").setText("hot")
    view.send_button.click()
    assert view.sampling.rows["temperature"].error.isVisible()
    assert view.composer.toPlainText() == "One"


def test_released_models_load_again_for_the_next_question(view, ask, settle):
    ask("One")
    view.release()
    settle()
    assert view._models._chat is None
    ask("Two")
    assert view.turns[1].cards[0].text


def test_a_thought_is_folded_and_a_call_takes_its_result(qtbot, view, ask, click, settle, dialogs, tmp_path):
    view.open_source(str(templates.parrot(tmp_path / "model", "qwen3", calling(ARGUMENTS, thought=MARKUP))))
    view.toolbox.editor.setPlainText("[{")
    ask("Rain?")
    assert not view.turns and view.toolbox.error.isVisible()
    dialogs.path = tiny.write_jsonl(tmp_path / "tools.json", [TOOLS])
    click(view.toolbox.open_button)
    click(view.send_button)
    settle()

    card = view.turns[0].cards[0]
    assert not card.thought.box.isVisible() and not card.box.isVisible()
    click(card.thought.button)
    assert card.thought.box.isVisible() and card.thought.box.text() == MARKUP
    assert [box.text() for box in card.calls.boxes] == ['weather(city="Tromsø, north", days=3)']
    qtbot.keyClicks(card.calls.fields[0], "Wet")
    card.calls.fields[0].setFocus()
    qtbot.keyClick(card.calls.fields[0], Qt.Key.Key_Return)
    settle()
    assert view.window().focusWidget() is view.composer
    _, called, returned = view.turns[1].prompt
    assert (called["reasoning_content"], called["tool_calls"][0]["function"]["arguments"]) == (
        MARKUP,
        ARGUMENTS,
    )
    assert returned == {"role": "tool", "name": "weather", "content": "Wet"}
    assert not card.calls.send.isVisible() and view.turns[1].cards[0].calls.send.isVisible()
