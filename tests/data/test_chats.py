"""Conversations as other programs write them: turns, parts, tools, trees, and one message a row."""

import csv
import io
import json
import random
import tracemalloc
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from studio.config import DataConfig
from studio.data.chats import message_rows
from studio.data.dataset import Dataset
from studio.data.examples import Conversation
from studio.data.rows import Row
from studio.events import Monitor
from tests.commands import whetstone
from tests.templates import TOOLS, answer, calling, result, user

CASES = Path(__file__).with_name("cases")
SYSTEM = {"role": "system", "content": "S"}
QA = [user("Q"), answer("A")]
TWICE = [*QA, user("R"), answer("B")]
OSLO = {"city": "Oslo"}
WEATHER = TOOLS[0]["function"]
CALL_ID = "abcde0000"


@pytest.fixture
def chats(write, read):
    return lambda rows, name="data.jsonl", **settings: [
        example.messages for example in read(write(rows, name), **settings)
    ]


def findings(report):
    return {finding.code: finding for finding in report.findings}


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "name",
    [
        "masked_turns.jsonl",
        "reasoning_parts.jsonl",
        "reasoning_field.jsonl",
        "vertex_contents.jsonl",
        "bedrock_system.jsonl",
        "bedrock_blocks.jsonl",
        "turn_pairs.jsonl",
        "calls_as_answers.jsonl",
        "message_tree.jsonl",
        "message_rows.jsonl",
        "chat_export.json",
        "templated_text.jsonl",
    ],
)
def test_each_case_is_read_with_no_options(name, tmp_path, capsys, read, report):
    expected = CASES / f"{Path(name).stem}.expected.jsonl"
    assert whetstone(capsys, "data", CASES / name, "--save", tmp_path / "out.jsonl")[0] == 0
    saved, wanted = (
        list(map(json.loads, path.read_text("utf-8").splitlines()))
        for path in (tmp_path / "out.jsonl", expected)
    )
    assert saved == wanted
    assert read(str(expected)) == read(str(CASES / name))
    found = report(str(CASES / name))
    assert {one.code for one in found.findings if one.level != "info"} <= {"few_examples", "unoffered_calls"}


@pytest.mark.parametrize(
    "name", ["vertex_contents.jsonl", "chat_export.json", "message_rows.jsonl", "templated_text.jsonl"]
)
def test_the_mapping_that_is_shown_reads_the_same_when_it_is_chosen(name, read):
    path = str(CASES / name)
    mapping = Dataset.open(DataConfig(path=path), Monitor()).about["mapping"]
    assert read(path, columns=mapping) == read(path)


def test_the_users_own_columns_come_first(read):
    vertex = str(CASES / "vertex_contents.jsonl")
    assert read(vertex, columns={"messages": "contents", "system": "systemInstruction"}) == read(vertex)
    paths = {"prompt": "prompt.replies[0].text", "response": "prompt.text"}
    turned = read(str(CASES / "message_tree.jsonl"), columns=paths)[0]
    assert turned.messages[1] == answer("When does the bakery open?")


@pytest.mark.parametrize(
    ("mark", "is_trained"),
    [
        *(({key: False}, False) for key in ("loss", "Train", "training", "trainable", "loss_mask", "weight")),
        ({"loss": "false"}, False),
        ({"step_loss_mask": 0}, False),
        ({"weight": "0"}, False),
        ({"masked": True}, False),
        *(({key: value}, True) for key in ("loss", "train") for value in (True, None, 1)),
        ({"masked": False}, True),
        ({"has_loss": False}, False),
        ({"label": False}, False),
        ({"rating": "thumbs_down"}, False),
        ({"annotation": {"rating": -1}}, False),
        ({"feedback": {"rating": "thumbsDown"}}, False),
        *(({"label": value}, True) for value in (True, 0, "negative")),
    ],
)
def test_masked_turns(mark, is_trained, chats):
    (messages,) = chats([{"messages": [user("Q"), answer("A") | mark, user("R"), answer("B")]}])
    assert messages == [user("Q"), answer("A") | ({} if is_trained else {"weight": 0}), *TWICE[2:]]


@pytest.mark.parametrize(
    "turns",
    [
        [{"Human": "Q", "GPT": "A"}, {"Human": "R", "GPT": "B"}],
        [{"answer": "A", "question": "Q", "turn": 1}, {"answer": "B", "question": "R", "turn": 2}],
        [{"input": "Q", "output": "A", "system": ""}, {"model": "big-1", "input": "R", "output": "B"}],
        [{"user": "Q"}, {"assistant": "A"}, {"user": "R", "assistant": None}, {"assistant": "B"}],
        [{"message": "Q", "response": "A"}, {"user_message": "R", "assistant_message": "B"}],
        [["Q", "A"], ["R", "B"]],
        [["human", "Q"], ["ai", "A"], ["human", "R"], ["ai", "B"]],
        ["Q", "A", "R", "B"],
        ["User: Q", "Assistant: A", "User: R", "Assistant: B"],
        list(map(json.dumps, TWICE)),
        [{"is_human": at % 2 == 0, "message": text} for at, text in enumerate("QARB")],
        [{"type": ("human", "ai")[at % 2], "data": {"content": text}} for at, text in enumerate("QARB")],
        {"from": ["human", "gpt"] * 2, "value": list("QARB")},
        [{"type": ("human", "ai")[at % 2], "content": text} for at, text in enumerate("QARB")],
        [{"author": {"role": turn["role"]}, "content": {"parts": [turn["content"]]}} for turn in TWICE],
    ],
)
def test_turns_without_a_role_field(turns, chats):
    assert chats([{"conversation": turns}] * 2) == [TWICE] * 2


def test_an_exchange_keeps_its_input_and_context_after_its_instruction(chats):
    turns = [
        {"input": "I", "instruction": "Q", "output": "A"},
        {"context": "C", "question": "R", "answer": "B"},
    ]
    assert chats([{"turns": turns}] * 2)[0] == [user("Q\n\nI"), answer("A"), user("R\n\nC"), answer("B")]


@pytest.mark.parametrize(
    ("mark", "is_unused"),
    [
        ({"weight": 0.2}, True),
        ({"rating": 2}, True),
        ({"mask": True}, True),
        ({"weight": 1}, False),
        ({"weight": 0}, False),
    ],
)
def test_a_grade_on_an_answer_that_is_trained_in_full_is_a_warning(mark, is_unused, write, report):
    found = findings(report(write([{"messages": [user("Q"), answer("A") | mark, *TWICE[2:]]}] * 2)))
    assert ("graded_turns" in found) == is_unused


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": ["Hm.", "So."]},
        {"reasoning": {"content": "Hm.\n\nSo.", "duration": 3}},
        {"thinking_blocks": [{"type": "thinking", "thinking": text} for text in ("Hm.", "So.")]},
        {"additional_kwargs": {"reasoning_content": "Hm.\n\nSo."}},
        {
            "reasoning_details": [
                {"type": "reasoning.summary", "summary": "Hm.\n\nSo."},
                {"type": "reasoning.encrypted", "data": "x"},
            ]
        },
        {
            "parts": [
                {"type": "step-start"},
                {"type": "reasoning", "text": "Hm.\n\nSo."},
                {"type": "text", "text": "A"},
            ]
        },
    ],
)
def test_a_thought_in_a_structure_gives_its_text(fields, chats):
    assert chats([{"messages": [user("Q"), answer("A") | fields]}]) == [
        [user("Q"), answer("A", "Hm.\n\nSo.")]
    ]


def test_a_thumb_down_on_an_answer_is_said_and_leaves_a_pair_whole(write, read, report):
    bad = answer("B") | {"rating": "thumbs_down"}
    assert "turn_thumbs" in findings(report(write([{"messages": [user("R"), bad, *QA]}])))
    pairs = read(write([{"chosen": QA, "rejected": [user("Q"), bad]}] * 2, "pairs.jsonl"))
    assert [pair.rejected for pair in pairs] == [[answer("B")]] * 2


def test_palms_context_is_the_system_prompt(chats):
    rows = [
        {"context": "S", "messages": [{"author": turn["role"], "content": turn["content"]} for turn in QA]}
    ]
    assert chats(rows) == chats(rows, columns={"system": "context"}) == [[SYSTEM, *QA]]


def test_unknown_speakers_of_an_exchange_can_be_named(write, report, chats):
    rows = [{"conversation": [{"Patient": "Q", "Doctor": "A"}]}] * 2
    assert "'Patient' is unknown" in report(write(rows)).problems[0].reason
    assert chats(rows, roles={"patient": "user", "doctor": "assistant"}) == [QA] * 2


def gemini():
    schema = json.loads(json.dumps(WEATHER).replace('"object"', '"OBJECT"').replace('"string"', '"STRING"'))
    call = {"functionCall": {"id": CALL_ID, "name": "weather", "args": OSLO}, "thoughtSignature": "x"}
    return {
        "system_instruction": {"parts": [{"text": "S"}]},
        "contents": [
            {"parts": [{"text": "Q"}]},
            {"role": "model", "parts": [{"text": "Hm.", "thought": True}, call]},
            {"parts": [{"functionResponse": {"id": CALL_ID, "name": "weather", "response": {"mm": 3}}}]},
            {"role": "model", "parts": [{"text": "A"}]},
        ],
        "tools": [{"functionDeclarations": [schema]}],
        "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
    }


def bedrock():
    spec = {
        "name": "weather",
        "description": WEATHER["description"],
        "inputSchema": {"json": WEATHER["parameters"]},
    }
    thought = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "x"}}}
    return {
        "system": [{"text": "S"}, {"cachePoint": {"type": "default"}}],
        "messages": [
            user([{"text": "Q"}]),
            answer([thought, {"toolUse": {"toolUseId": CALL_ID, "name": "weather", "input": OSLO}}]),
            user(
                [{"toolResult": {"toolUseId": CALL_ID, "name": "weather", "content": [{"json": {"mm": 3}}]}}]
            ),
            answer([{"text": "A"}]),
        ],
        "toolConfig": {"tools": [{"toolSpec": spec}]},
    }


def responses_api():
    return {
        "system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            user([{"type": "input_text", "text": "Q"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": CALL_ID, "name": "weather", "arguments": json.dumps(OSLO)},
            {"type": "function_call_output", "call_id": CALL_ID, "name": "weather", "output": '{"mm": 3}'},
            answer([{"type": "output_text", "text": "A"}]),
        ],
        "tools": [{"type": "function", **WEATHER}],
    }


WITH_CALL = Conversation(
    [SYSTEM, user("Q"), calling(OSLO, thought="Hm."), result('{"mm": 3}'), answer("A")], TOOLS
)


@pytest.mark.parametrize("row", [gemini, bedrock, responses_api])
def test_thoughts_calls_results_and_tools_of_each_provider(row, write, read):
    assert read(write([row()] * 2)) == [WITH_CALL] * 2
    cells = {name: json.dumps(cell) for name, cell in row().items()}
    assert read(write(as_csv([cells]), "table.csv")) == [WITH_CALL]


@pytest.mark.parametrize("row", [gemini, bedrock])
def test_parquet_gives_each_part_the_fields_of_all_the_others(row, tmp_path, read):
    pq.write_table(pa.Table.from_pylist([row()]), tmp_path / "data.parquet")
    assert read(str(tmp_path / "data.parquet")) == [WITH_CALL]


GLAIVE = {
    "system": "SYSTEM: You help with access to the following functions. Use them if required -\n"
    f"{json.dumps(WEATHER, indent=4)}\n\n",
    "chat": """USER: Q\n\n\nASSISTANT: <functioncall> {"name": "weather", "arguments": '{"city": "L'Aquila"}'} """
    "<|endoftext|>\n\n\nFUNCTION RESPONSE: 3\n\n\nASSISTANT: A <|endoftext|>\n\n\n",
}


def test_glaives_tools_and_calls_become_the_models_own(write, read):
    (chat,) = read(write([GLAIVE]))
    assert [message["content"] for message in chat.messages] == ["You help.", "Q", "", "3", "A"]
    assert chat.messages[2]["tool_calls"][0]["function"] == {
        "name": "weather",
        "arguments": {"city": "L'Aquila"},
    }
    assert chat.tools == TOOLS
    (chat,) = read(write([GLAIVE | {"system": GLAIVE["system"] + "Write <functioncall>."}], "asked.jsonl"))
    assert chat.messages[2]["content"].startswith("<functioncall>")


CALL = {"name": "weather", "arguments": OSLO}


@pytest.mark.parametrize(
    "turns",
    [
        [{"from": "function_call", "value": f"<think>\nHm.\n</think>\n\n{json.dumps(CALL)}"}],
        [{"type": "ai", "content": "", "thought": "Hm.", "tool_calls": [{"name": "weather", "args": OSLO}]}],
        [{"role": "assistant", "tool_plan": "Hm.", "function_calls": "weather(city='Oslo')"}],
        [answer("Hm.") | {"channel": "analysis"}, {"role": "assistant", "function_call": CALL}],
    ],
)
def test_other_spellings_of_a_thought_and_a_call(turns, write, read):
    offer = SYSTEM | {"functions": json.dumps([WEATHER])}
    row = {"messages": [offer, user("Q"), *turns, {"role": "environment", "content": "3"}]}
    called = answer("", "Hm.") | {"tool_calls": [{"type": "function", "function": CALL}]}
    assert read(write([row] * 2)) == 2 * [
        Conversation([SYSTEM, user("Q"), called, {"role": "tool", "content": "3"}], TOOLS)
    ]


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        (answer("A") | {"function_calls": "weather(here())"}, "named, literal arguments"),
        (
            answer("No. A") | {"train_detail": [{"begin_offset": 0, "end_offset": 3, "train": False}]},
            "Part of",
        ),
        (answer([{"type": "text", "text": "No.", "train": False}, {"type": "text", "text": "A"}]), "Part of"),
    ],
)
def test_what_cannot_be_trained_as_it_was_meant_is_left_out(turn, reason, write, report):
    (problem,) = report(write([{"messages": QA}, {"messages": [user("Q"), turn]}])).problems
    assert reason in problem.reason


ITEMS = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "message", **answer([{"type": "output_text", "text": "A", "annotations": []}])},
]
GEMINIS = {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "A"}]}
LOGGED = [
    {"instructions": "S", "input": "Q", "output": ITEMS},
    {"request": {"messages": [SYSTEM, user("Q")]}, "response": {"object": "response", "output": ITEMS}},
    {"messages": [SYSTEM, user("Q")], "response": {"choices": [{"message": answer("A", "Hm.")}]}},
    {"system": "S", "prompt": "Q", "response": {"candidates": [{"content": GEMINIS}]}},
    {
        "system": "S",
        "prompt": [{"type": "text", "text": "Q"}],
        "response": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A"}],
    },
]


@pytest.mark.parametrize("row", LOGGED)
def test_a_logged_response_gives_its_answer(row, chats):
    assert chats([row] * 2) == [[SYSTEM, user("Q"), answer("A", "Hm.")]] * 2


def test_a_path_into_a_response_and_an_answer_in_json_stay(chats):
    chosen = {"prompt": "input", "response": "output[0].summary[0].text"}
    assert chats(LOGGED[:1] * 2, columns=chosen)[0] == [user("Q"), answer("Hm.")]
    boxes = [{"type": "text", "text": "Total", "box": [1, 2]}, {"type": "image"}]
    assert chats([{"prompt": "Q", "response": boxes}]) == [[user("Q"), answer(json.dumps(boxes))]]


def test_ultrachats_list_and_axolotls_segments(chats):
    assert chats([{"id": "0", "data": ["Why so?", "A"]}] * 2)[0] == [user("Why so?"), answer("A")]
    segments = [{"label": text in "AB", "text": text} for text in "QRAB"]
    assert chats([{"segments": segments}] * 2)[0] == [user("QR"), answer("AB")]


@pytest.mark.parametrize(
    "structure",
    [
        [{"text": "Oslo", "label": "CITY"}],
        [{"image": "a.png", "caption": "x"}],
        {"parts": 3, "cost": 2},
        [1, 2],
    ],
)
def test_an_answer_that_is_a_structure_stays_one(structure, chats):
    assert chats([{"messages": [user("Q"), answer(structure)]}]) == [
        [user("Q"), answer(json.dumps(structure))]
    ]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "a.png"}},
        {"type": "input_audio", "input_audio": {"data": "AA=="}},
        {"type": "image"},
        {"image": {"format": "png", "source": {"bytes": "AA=="}}},
        {"inlineData": {"mimeType": "audio/wav", "data": "AA=="}},
        {"file_data": {"file_uri": "gs://a.pdf"}},
        {"type": "tool_result", "content": [{"type": "image", "source": {"data": "AA=="}}]},
    ],
)
def test_a_picture_or_sound_in_a_message_leaves_its_row_out(part, write, report):
    found = report(write([{"messages": QA}, {"messages": [user([{"text": "Q"}, part]), answer("A")]}]))
    assert [(problem.line, "only text" in problem.reason) for problem in found.problems] == [(2, True)]
    assert any(one.level == "warning" and "a picture, a sound" in one.text for one in found.findings)


def test_a_part_of_an_unknown_kind_is_never_trained_as_json(write, report):
    rows = [{"messages": [user("Q"), answer([{"text": "A"}, {"executableCode": {"code": "1"}}])]}]
    assert "'executableCode'" in report(write(rows)).problems[0].reason


def test_xlams_parameters_become_a_json_schema(write, read):
    parameters = {
        "type": {"description": "Kind", "type": "str"},
        "days": {"description": "When", "type": "List[int], optional", "default": [1]},
    }
    calls = [{"name": "weather", "arguments": {"type": kind}} for kind in ("rain", "sun")]
    tools = [{"name": "weather", "parameters": parameters}]
    (example,) = read(
        write([{"id": 0, "query": "Q", "answers": json.dumps(calls), "tools": json.dumps(tools)}])
    )
    assert [call["function"] for call in example.messages[1]["tool_calls"]] == calls
    assert example.tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "type": {"description": "Kind", "type": "string"},
            "days": {"description": "When", "default": [1], "type": "array", "items": {"type": "integer"}},
        },
        "required": ["type"],
    }


def test_json_is_a_call_only_beside_tools_and_in_the_form_of_one(chats, write, report):
    call = json.dumps([{"name": "weather", "arguments": OSLO}])
    rows = [
        {"query": "Q", "answers": text, "tools": TOOLS} for text in ('{"name": "Ada"}', "[1] is wet.", "[]")
    ]
    rows.append({"query": "Q", "answers": call, "tools": []})
    assert [messages[1] for messages in chats(rows)] == list(
        map(answer, ['{"name": "Ada"}', "[1] is wet.", call])
    )
    assert report(write(rows)).problems[0].reason == "The answer is an empty list of calls."


def node(text, *replies, **fields):
    role = "prompter" if text.startswith(("Q", "R")) else "assistant"
    return {"message_id": text, "role": role, "text": text, "rank": None, "replies": list(replies), **fields}


def flattened(tree, parent=None):
    yield {"parent_id": parent} | {key: value for key, value in tree.items() if key != "replies"}
    for reply in tree["replies"]:
        yield from flattened(reply, tree["message_id"])


TREE = node(
    "Q",
    node("unranked"),
    node("second", rank=2),
    node("deleted", rank=0, deleted=True),
    node("spam", rank=0, review_result=False),
    node(
        "A", node("R unanswered"), node("R", node("worse", rank=1), node("B", node("R last"), rank=0)), rank=1
    ),
)


def test_a_tree_gives_its_best_ranked_branch(chats, write, report):
    rows = [{"message_tree_id": "t", "prompt": TREE}]
    assert chats(rows) == chats([TREE]) == [TWICE]
    assert findings(report(write(rows)))["best_branch"].count == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_rows_of_a_tree_give_the_same_branch_in_any_order(seed, chats, write, report):
    rows = list(flattened(TREE))
    random.Random(seed).shuffle(rows)
    assert chats(rows) == [TWICE]
    assert "Not trained: 7 messages" in findings(report(write(rows)))["message_rows"].text


def test_numbered_rows_as_pandas_saves_them(chats):
    table = "id,parent_id,role,text\n0,,user,Q\n1,0.0,assistant,A\n2,,user,R\n3,2.0,assistant,1.50\n"
    assert chats(table, "rows.csv") == [QA, [user("R"), answer("1.50")]]


def test_a_reply_to_nothing_and_a_loop_are_accounted_for(write, report):
    rows = [*flattened(node("Q", node("A"))), *flattened(node("B"), "gone")]
    rows += [*flattened(node("R"), "C"), *flattened(node("C"), "R")]
    found = report(write(rows))
    assert [(one.line, one.reason) for one in found.problems] == [
        (3, "The message replies to 'gone', which is not in the file.")
    ]
    assert found.usable == 1 and "Not trained: 2 messages" in findings(found)["message_rows"].text


def test_rows_are_joined_by_their_chat_and_put_in_order(chats):
    rows = [
        {"Conversation ID": chat, "Turn": 9 + at, "Speaker": ("Customer", "Agent")[at % 2], "Message": text}
        for chat, texts in (("x", "QARB"), ("y", "QA"))
        for at, text in enumerate(texts)
    ]
    assert chats(as_csv(sorted(rows, key=lambda row: -row["Turn"])), "log.csv") == [TWICE, QA]


def test_rows_with_no_link_are_one_chat_from_each_system_message(chats, write, report):
    rows = [SYSTEM, *TWICE, SYSTEM, *QA]
    assert chats(rows) == [[SYSTEM, *TWICE], [SYSTEM, *QA]]
    finding = findings(report(write(rows)))["message_rows"]
    assert finding.level == "warning"
    assert chats(rows, **finding.remedies[0].changes)[1] == [user("Q"), answer("user")]


@pytest.mark.parametrize("link", ["id", "call_id"])
def test_other_names_for_the_chat_of_a_row(link, chats):
    assert chats([{link: chat, **turn} for chat in (1, 2) for turn in QA]) == [QA, QA]


def test_an_id_that_counts_the_turns_of_each_chat_does_not_join_rows(chats):
    rows = [{"id": at + 1, **turn} for at, turn in enumerate([SYSTEM, *QA])]
    assert chats(rows * 2) == [[SYSTEM, *QA]] * 2


def test_numbered_messages_are_put_in_order(chats):
    assert chats([{"chat_id": 1, "message_id": at, **TWICE[at]} for at in (3, 2, 1, 0)]) == [TWICE]


def test_an_earlier_row_with_a_thumb_down_is_only_context(chats):
    thumbs = ("", "thumbs_down", "", "thumbs_up")
    rows = [{"chat_id": 1, **turn, "rating": thumb} for turn, thumb in zip(TWICE, thumbs, strict=True)]
    assert chats(rows) == [[user("Q"), answer("A") | {"weight": 0}, *TWICE[2:]]]


@pytest.mark.parametrize(("text", "reason"), [("#N/A", "#N/A"), ("Yes, and?", "lacks its message on line 4")])
def test_a_chat_with_a_row_that_is_lost_is_left_out(text, reason, write, report):
    lines = ["1,user,Hi", "1,assistant,Ho", f"1,user,{text}", "1,assistant,So", "2,user,Hi", "2,assistant,Ho"]
    found = report(write("\n".join(["chat_id,role,content", *lines]), "log.csv"))
    assert found.usable == 1
    assert any(reason in problem.reason for problem in found.problems)


@pytest.mark.parametrize("senders", [("Ann", "Bob"), ("customer",)])
def test_tickets_with_a_row_each_are_not_chats(senders, chats):
    rows = [
        {"ticket_id": n, "sender": senders[n % len(senders)], "text": f"Fault {n}", "category": "repairs"}
        for n in range(6)
    ]
    assert chats(rows)[0] == [user("Fault 0"), answer("repairs")]


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        ("Human: Q\nAI: A", "Q"),
        ("### Context:\nC\n\n### Question:\nQ\n\n### Answer:\nA", "C\n\nQ"),
        ("### Instruction:\nQ\n\n### Input:\nI\n\n### Output:\nA", "Q\n\nI"),
        (
            "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>Q<|END_OF_TURN_TOKEN|>"
            "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|><|START_RESPONSE|>A<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
            "Q",
        ),
    ],
)
def test_no_marker_of_a_template_is_left_in_its_turns(text, asked, chats):
    assert chats([{"text": text}]) == [[user(asked), answer("A")]]


def test_joining_rows_takes_no_memory_for_them():
    def rows():
        for number in range(4000):
            yield Row(number, {"chat": number % 1000, **QA[number // 1000 % 2], "content": f"{number:1000}"})

    tracemalloc.start()
    count = sum(
        1
        for _ in message_rows.joined(
            rows(), message_rows.Columns("role", "content", "chat"), "messages", Counter(), {}
        )
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000 and peak < 400_000  # a tenth of their text


def test_a_chat_of_too_many_rows_is_refused(write, report):
    rows = [{"chat_id": 1, **QA[number % 2]} for number in range(1200)]
    assert "limit of 1,000 messages" in report(write(rows)).problems[0].reason


def said(role, *parts, kind="text", recipient="all", metadata=None, **content):
    content = {"content_type": kind, **({"parts": list(parts)} if parts else content)}
    return {"author": {"role": role}, "content": content, "recipient": recipient, "metadata": metadata or {}}


def export(*messages):
    mapping = {
        str(at): {"parent": str(at - 1) if at else None, "children": [str(at + 1)], "message": message}
        for at, message in enumerate([None, *messages])
    }
    mapping["abandoned"] = {"parent": "1", "children": [], "message": said("assistant", "Old")}
    return {"title": "T", "mapping": mapping, "current_node": str(len(messages)), "is_archived": False}


def test_chatgpts_export_gives_what_the_user_saw(chats, write, report):
    hidden = {"is_visually_hidden_from_conversation": True}
    spoken = [{"content_type": "audio_transcription", "text": "R"}, {"content_type": "audio_asset_pointer"}]
    picture = {"content_type": "image_asset_pointer", "asset_pointer": "file-service://a"}
    saved = [
        export(
            said("system", "", metadata=hidden),
            said("user", kind="user_editable_context", user_instructions="S", metadata=hidden),
            said("user", "Q"),
            said("system", "Remember this.", metadata=hidden),
            said("assistant", kind="model_editable_context", model_set_context=""),
            said("assistant", kind="thoughts", thoughts=[{"summary": "Musing", "content": "Hm."}]),
            said("assistant", kind="reasoning_recap", content="Thought for 2 seconds"),
            said("assistant", "A"),
            said("user", *spoken, kind="multimodal_text"),
            said("assistant", kind="code", text='search("R")', recipient="web"),
            said("tool", kind="tether_quote", text="A page"),
            said("assistant", "B \ue200cite\ue202turn0search1\ue201"),
        ),
        export(said("user", picture, "Q", kind="multimodal_text"), said("assistant", "A")),
        export(said("user", "Q", metadata={"attachments": [{"name": "a.pdf"}]}), said("assistant", "A")),
    ]
    text = json.dumps(saved)
    assert chats(text, "conversations.json") == [[SYSTEM, user("Q"), answer("A", "Hm."), *TWICE[2:]]]
    found = report(write(text, "conversations.json"))
    assert [problem.reason.split("'")[1] for problem in found.problems] == ["image", "file"]
    assert findings(found)["export_tools"].count == 1


def test_claudes_export(chats):
    turns = [
        {
            "uuid": "u",
            "sender": sender,
            "text": text,
            "content": [{"type": "text", "text": text}],
            "files": [],
        }
        for sender, text in (("human", "Q"), ("assistant", "A"))
    ]
    assert chats([{"uuid": "c", "name": "T", "chat_messages": turns}]) == [QA]


def scrambled(value, rng):
    """With one value, at any depth, replaced by another kind of thing."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = scrambled(value[key], rng)
        return value
    return rng.choice([None, 7, True, "", "[{", "\ud800", [], {}, [None], [[]], {"type": []}, [{"text": {}}]])


@pytest.mark.parametrize(
    "row",
    [
        gemini(),
        bedrock(),
        responses_api(),
        {"prompt": TREE},
        GLAIVE,
        *LOGGED[:4],
        export(
            said("user", "Q"),
            said("assistant", kind="thoughts", thoughts=[{"content": "H"}]),
            said("assistant", "A"),
        ),
        {"conversation": [{"human": "Q", "assistant": "A"}, ["R", "B"]]},
        {"query": "Q", "answers": [{"name": "weather", "arguments": OSLO}], "tools": TOOLS},
    ],
)
def test_a_damaged_row_is_read_or_listed(row, write, report):
    rng = random.Random(0)
    found = report(write([row] * 200 + [scrambled(row, rng) for _ in range(400)]))
    assert found.usable >= 200 and found.problems and found.usable + len(found.problems) == 600


@pytest.mark.parametrize("key, is_note", [("private", True), ("is_internal", True), ("public", False)])
def test_a_helpdesks_notes_are_left_out(key, is_note, write, chats, report):
    turns = [turn | {key: not is_note} for turn in QA]
    turns.insert(1, answer("Do not refund.") | {key: is_note})
    for rows in ([{"messages": turns}], [{"chat_id": 1, **turn} for turn in turns]):
        assert chats(rows) == [QA]
        assert "private_turns" in findings(report(write(rows)))


def test_a_tickets_comments_are_a_chat(chats):
    comments = [{"author": {"role": "end-user"}, "body": "Q"}, {"author": {"role": "agent"}, "body": "A"}]
    assert chats([{"id": n, "status": "solved", "comments": comments} for n in range(3)]) == [QA] * 3


def test_a_condition_on_single_messages_says_that_it_judges_whole_chats(write, report):
    rows = [{"chat_id": 1, **turn, "lang": lang, "team": "a"} for turn, lang in zip(QA, "fe", strict=True)]
    assert "condition_on_chats" in findings(report(write(rows), where=["Lang = e"]))
    assert "condition_on_chats" not in findings(report(write(rows), where=["team = a"]))
