"""Files whose likeliest reading is not what their author meant. Each is read rightly, or warns."""

import json
import zipfile
from pathlib import Path

import openpyxl
import pytest

from studio.config import DataConfig
from studio.data.messages.python_calls import python_calls
from studio.data.rows import BadRow
from studio.errors import StudioError
from tests.data.remedies import mended, only, texts, warnings

STORY = "It rained for a week. Then the river rose, and we left the valley for good."


@pytest.fixture
def data(write):
    return lambda content, name="data.jsonl", **settings: DataConfig(path=write(content, name), **settings)


def test_a_list_of_questions_is_not_silently_a_dialogue(data, capsys):
    turns = ["Write a note about the rain.", "Make it shorter."]
    config = data([{"question_id": 1, "turns": turns}])
    assert texts(mended(config, "unattributed_turns", capsys, "They take")) == [tuple(turns)]

    rows = [
        {"question_id": 1, "turns": turns},
        {"question_id": 2, "turns": turns, "reference": [STORY, "Rain."]},
    ]
    config = mended(data(rows), "unattributed_turns", capsys, "Their answers")
    assert texts(config) == [(turns[0], STORY, turns[1], "Rain.")]


@pytest.mark.parametrize("turns", [["What happened?", STORY], ["User: What happened?", "Assistant: Rain."]])
def test_texts_that_plainly_take_turns_get_no_warning(data, turns):
    assert warnings(data([{"id": 1, "turns": turns}])) == []


@pytest.mark.parametrize(
    ("header", "customer", "company"),
    [
        ("tweet_id,author_id,inbound,text,response_tweet_id,in_response_to_tweet_id", "True", "False"),
        ("mail_id,author_id,direction,body,next_id,reply_to_mail_id", "inbound", "outbound"),
        ("post_id,author,is_agent,text,next_id,parent_post_id", "0", "1"),
    ],
)
def test_messages_are_joined_by_the_ids_that_they_reply_to(data, header, customer, company):
    rows = f"""{header}
2,Acme,{company},Restart it.,3,1.0
1,70,{customer},It froze.,2,
3,70,{customer},No luck.,4,2.0
4,Acme,{company},Send it in.,,3.0
5,71,{customer},Where is my box?,6,
6,Acme,{company},On its way.,,5.0
"""
    config = data(rows, "support.csv")
    expected = [("It froze.", "Restart it.", "No luck.", "Send it in."), ("Where is my box?", "On its way.")]
    assert (texts(config), warnings(config)) == (expected, [])


def test_a_flag_in_rows_that_are_not_linked_is_a_label(data):
    rows = [{"text": f"Essay {n} is about rain.", "is_human": n % 2 == 0} for n in range(6)]
    assert texts(data(rows))[0] == ("Essay 0 is about rain.", "true")


def test_a_forums_posts_are_joined_only_if_asked(data, read, capsys):
    posts = [(1, None, "ann"), (2, 1, "bob"), (3, 2, "ann"), (4, 3, "cy"), (5, None, "di"), (6, 5, "ed")]
    rows = [{"id": n, "parent_id": to, "author": by, "body": f"Post {n}."} for n, to, by in posts]
    with pytest.raises(StudioError, match="--map messages=body"):
        read(data(rows).path)
    rows = [row | {"forum": "rain"} for row in rows]
    config = mended(data(rows), "replies_as_text", capsys, "Join")
    assert texts(config) == [("Post 1.", "Post 2.", "Post 3.", "Post 4."), ("Post 5.", "Post 6.")]
    assert [turn["role"] for turn in read(config.path, columns=config.columns)[0].messages] == [
        "user",
        "assistant",
    ] * 2
    config = mended(data(rows), "replies_as_text", capsys, "It is plain")
    assert len(read(config.path, columns=config.columns)) == 6


def sheet(path, rows, hidden):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.active.column_dimensions[hidden].hidden = True
    book.save(path)
    return DataConfig(path=str(path))


@pytest.mark.parametrize("visible", ["Reply", "Final answer", "Answer"])
def test_a_visible_column_wins_over_a_hidden_one(tmp_path, visible):
    rows = [["Question", "Answer", visible], *([f"Why {n}?", n, f"It is new, {n}."] for n in range(4))]
    config = sheet(tmp_path / "data.xlsx", rows, "B")
    assert texts(config)[0] == ("Why 0?", "It is new, 0.")
    assert texts(config.changed(only(config, "hidden_columns").remedies[0].changes))[0] == ("Why 0?", "0")


def test_a_hidden_column_that_nothing_replaces_is_a_warning(tmp_path, capsys):
    config = sheet(tmp_path / "data.xlsx", [["Question", "Answer"], ["Why?", "So."]], "B")
    assert texts(mended(config, "hidden_columns", capsys)) == [("Why?", "So.")]


def test_an_ods_file_hides_columns_too(tmp_path):
    def row(*cells):
        return "".join(
            [
                "<t:table-row>",
                *(f"<t:table-cell><x:p>{c}</x:p></t:table-cell>" for c in cells),
                "</t:table-row>",
            ]
        )

    names = "urn:oasis:names:tc:opendocument:xmlns"
    content = (
        f'<t:table xmlns:t="{names}:table:1.0" xmlns:x="{names}:text:1.0">'
        '<t:table-column t:number-columns-repeated="2"/><t:table-column t:visibility="collapse"/>'
        f"{row('id', 'Question', 'Answer', 'Reply')}{row(1, 'Why?', 'Old.', 'New.')}</t:table>"
    )
    with zipfile.ZipFile(tmp_path / "data.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "")
        archive.writestr("content.xml", content)
    assert texts(DataConfig(path=str(tmp_path / "data.ods"))) == [("Why?", "New.")]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([{"text": "Summarise this"}, {"text": "It rained."}], "Summarise this\nIt rained."),
        ([{"text": "It says "}, {"text": "rain"}, {"text": ""}, {"text": "."}], "It says rain."),
        ([{"text": "文中说"}, {"text": "下雨", "citations": [{"document_index": 0}]}], "文中说下雨"),
    ],
)
def test_text_parts_do_not_run_together(data, parts, expected):
    content = [{"type": "text", **part} for part in parts]
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": content}]
    assert texts(data([{"messages": messages}])) == [(expected, expected)]


@pytest.mark.parametrize(
    ("text", "asked", "thought", "said"),
    [
        ("### Question: Q\n### Reasoning: R\n### Answer: A", "Q", "R", "A"),
        ("### Instruction:\nQ\n\n### Input:\nI\n\n### Thought\nR\n\n### Response:\nA", "Q\n\nI", "R", "A"),
        (
            "### Instruction:\nQ\n### Analysis:\nR\n### Input:\nI\n### Response:\nA",
            "Q\n### Analysis:\nR\n\nI",
            None,
            "A",
        ),
        (
            "### Instruction:\nQ\n## Report\n### Analysis\nR\n### Response:\nA",
            "Q\n## Report\n### Analysis\nR",
            None,
            "A",
        ),
        ("### Question: Q\n### Answer: A\n### Reasoning: R", "Q", None, "A\n### Reasoning: R"),
    ],
)
def test_a_section_of_reasoning_before_the_answer_is_its_thought(write, read, text, asked, thought, said):
    [example] = read(write([{"text": text}]))
    question, answer = example.messages
    assert (question["content"], answer.get("reasoning_content"), answer["content"]) == (asked, thought, said)


def test_a_stray_json_file_does_not_displace_a_folders_texts(write, read, tmp_path):
    write("It rained.", "notes/a.txt")
    write(json.dumps({"title": "My notes", "tags": ["rain"], "made": {"year": 2024}}), "notes/meta.json")
    assert [one.text for one in read(str(tmp_path / "notes"))] == ["It rained."]
    write(json.dumps([{"question": "Why?", "answer": "So."}]), "notes/qa.json")
    config = DataConfig(path=str(tmp_path / "notes"))
    assert (texts(config), warnings(config)) == ([("Why?", "So.")], [])
    write(STORY, "notes/b.txt")
    assert warnings(config) == ["unread_texts"]


def test_a_refused_index_names_the_texts_that_it_displaced(write, read, tmp_path):
    write(STORY, "notes/a.txt")
    write(json.dumps([{"file": "a.txt", "bytes": 75}]), "notes/index.json")
    with pytest.raises(StudioError, match=r"not trained on: a\.txt"):
        read(str(tmp_path / "notes"))


def test_calls_in_a_python_list_are_calls(write, read):
    parameters = {"type": "dict", "properties": {"from": {"type": "string"}}}
    tools = [{"name": "Rain (daily) API", "parameters": parameters}, {"name": "clock", "parameters": {}}]
    system = (
        f"Help out. It is 10:00.These functions are yours:\n{json.dumps(tools)}. \n"
        "Write calls as [f(key=value)]\n\nAdd no other text.\nBe brief."
    )
    said = [
        '[Rain (daily) API(from="Oslo, (NO)", day-list=[1, 2], exact=true), clock()]',
        "No.",
        "[clock(9)]",
    ]
    rows = [
        {
            "system": system,
            "conversations": [{"from": "user", "value": "Q"}, {"from": "assistant", "value": one}],
        }
        for one in said
    ]
    calling, declining = read(write(rows))
    for example in (calling, declining):
        assert example.messages[0]["content"] == "Help out. It is 10:00.\nBe brief."
        assert [tool["function"]["name"] for tool in example.tools] == ["Rain (daily) API", "clock"]
    assert calling.messages[2]["content"] == ""
    assert [call["function"] for call in calling.messages[2]["tool_calls"]] == [
        {"name": "Rain (daily) API", "arguments": {"from": "Oslo, (NO)", "day-list": [1, 2], "exact": True}},
        {"name": "clock", "arguments": {}},
    ]
    [example] = read(write([{"tools": tools, "prompt": "Q", "response": "[clock()]"}]))
    assert example.messages[1]["tool_calls"][0]["function"]["name"] == "clock"


def test_a_list_in_a_system_prompt_that_nothing_calls_stays(data):
    system = 'Our staff: [{"name": "Ann"}]'
    assert texts(data([{"system": system, "prompt": "Who?", "response": "[Ann]"}])) == [
        (system, "Who?", "[Ann]")
    ]


@pytest.mark.parametrize(
    "text",
    ["f(a=1", "f(1)", "f(a=b)", "f(a=1) and so on", "f(a=" + "(" * 10**5, "f(a=" + "\\'" * 10**5],
    ids=range(6),
)
def test_a_call_that_is_not_literal_is_refused(text):
    with pytest.raises(BadRow):
        python_calls(text)


@pytest.mark.parametrize("stem", ["answer", "option_", "Antwort "])
def test_no_hint_picks_the_first_of_several_answers(data, stem):
    rows = [
        {"question": f"Why is it day {n}?"}
        | {f"{stem}{k}": f"Because of reason {k}, {n}." for k in (1, 2, 3)}
        for n in range(5)
    ]
    with pytest.raises(StudioError, match="rival answers") as refusal:
        texts(data(rows))
    assert "--map" not in str(refusal.value)
    assert texts(data(rows, columns={"response": f"{stem}2"}))[0][1] == "Because of reason 2, 0."


def test_a_parent_that_is_no_message_does_not_link_them(data):
    rows = [
        {"id": n, "chat_id": 7, "parent_account_id": 1, "role": role, "text": text}
        for n, (role, text) in enumerate([("user", "Q"), ("assistant", "A")], 1)
    ]
    assert (texts(data(rows)), warnings(data(rows))) == ([("Q", "A")], [])


def test_a_chat_in_numpys_spelling_is_read_as_one(read):
    example = read(str(Path(__file__).with_name("cases") / "numpy_chats.csv"))[0]
    assert [turn["content"] for turn in example.messages] == ["Count.", "What follows 0?", "It is 1."]


def test_linked_rows_with_a_label_get_the_hint_for_that(data):
    rows = [
        {
            "id": n,
            "parent_id": n - 1,
            "body": f"The printer on floor {n} is jammed.",
            "team": f"desk {'ab'[n % 2]}",
            "size": "ab"[n % 2],
            "topic": "ab"[n % 2],
        }
        for n in range(1, 9)
    ]
    rows = [
        {"Anliegen": row.pop("body"), "message": "Please help me with this soon, thanks."} | row
        for row in rows
    ]
    with pytest.raises(StudioError, match="--map response=team"):
        texts(data(rows))


def said(role, content, **marks):
    return {"role": role, "content": content, **marks}


def test_a_chat_that_is_private_as_a_whole_has_no_notes(data, report):
    turns = [said("user", "Q", private=True), said("assistant", "A", private=True)]
    for rows in ([{"messages": turns}], [{"chat_id": 1, **turn} for turn in turns]):
        config = data(rows)
        assert texts(config) == [("Q", "A")]
        assert "private_turns" not in [one.code for one in report(config.path).findings]


def test_an_agents_internal_steps_are_no_notes(data):
    turns = [
        said("system", "Be brief.", internal=True),
        said("user", "Q"),
        said("assistant", "", internal=True, tool_calls=[{"name": "clock"}]),
        said("tool", "9:30", internal=True),
        said("assistant", "Do not refund.", internal=True),
        said("assistant", "A"),
    ]
    assert texts(data([{"messages": turns}])) == [("Be brief.", "Q", "", "9:30", "A")]


@pytest.mark.parametrize(("roles", "role"), [({}, "tool"), ({"environment": "user"}, "user")])
def test_the_users_own_roles_come_first(write, read, roles, role):
    turns = [said("user", "Go."), said("assistant", "Look."), said("environment", "A door.")]
    [example] = read(write([{"messages": [*turns, said("assistant", "Open it.")]}]), roles=roles)
    assert example.messages[2]["role"] == role


def test_a_section_that_may_belong_to_the_question_is_a_warning(data):
    text = "### Instruction:\nGrade it.\n### {}:\nIt rained.\n### Response:\n7/10"
    assert warnings(data([{"text": text.format("Explanation")}])) == ["thought_section"]
    assert warnings(data([{"text": text.format("Reasoning")}])) == []


def test_a_system_prompt_loses_only_what_asks_for_the_other_form(data):
    system = (
        "If you decide to call one, write [f(key=value)]. Speak French.\n\nYou are a clerk with these tools:\n"
        '[{"name": "refund", "parameters": {}}]\nNever make a tool call for over $100. Add no other text.'
    )
    [(kept, *_)] = texts(data([{"system": system, "prompt": "Q", "response": "[refund(sum=3)]"}]))
    assert kept == "Speak French.\n\nYou are a clerk with these tools:\nNever make a tool call for over $100."


@pytest.mark.parametrize(
    "options", [{"temperature": 0.7, "top_p": 0.9}, ["Well, it rained.", "Oh."], "premium"]
)
def test_options_that_no_answer_picks_from_are_not_silently_choices(data, capsys, options):
    config = data([{"prompt": "Why?", "response": "It rained.", "options": options}])
    assert texts(config) == [("Why?", "It rained.")]
    assert texts(mended(config, "multiple_choice", capsys, "They are choices"))[0][0].startswith("Why?\n\n")


@pytest.mark.parametrize(
    "answer", ["b", "AB", "It fell all week, so (B).", "答案是B", "Because of the rain."]
)
def test_an_answer_may_pick_its_choice_in_many_ways(data, answer):
    config = data([{"prompt": "Why?", "response": answer, "options": ["Sun", "Rain"]}])
    assert (texts(config), warnings(config)) == ([("Why?\n\nA. Sun\nB. Rain", answer)], [])


def test_a_list_of_targets_may_be_one_answer(data, capsys):
    config = data([{"inputs": "Rain in Oslo", "targets": ["O", "O", "B-LOC"]}])
    assert texts(mended(config, "first_answer", capsys, "Train the whole"))[0][1] == '["O", "O", "B-LOC"]'


def test_messages_with_a_label_each_are_not_silently_chats(data, capsys):
    config = data("chat_id,speaker,text,intent\n1,customer,Q,ask\n1,agent,A,inform\n", "data.csv")
    assert texts(mended(config, "labelled_messages", capsys, "Learn")) == [("Q", "ask"), ("A", "inform")]
    assert texts(mended(config, "labelled_messages", capsys, "They are")) == [("Q", "A")]
    config = data("chat_id,speaker,text,category\n1,customer,Q,post\n1,agent,A,post\n", "data.csv")
    assert (texts(config), warnings(config)) == ([("Q", "A")], [])


def test_labelled_messages_from_one_side_are_no_chats(data):
    config = data("ticket_id,direction,body,category\n1,inbound,Q,post\n1,inbound,R,bills\n", "data.csv")
    assert texts(config) == [("Q", "post"), ("R", "bills")]


def test_a_hidden_answer_does_not_silently_give_way_to_a_label(tmp_path, capsys):
    config = sheet(tmp_path / "data.xlsx", [["Question", "Answer", "Category"], ["Why?", "So.", "a"]], "B")
    assert texts(mended(config, "hidden_columns", capsys, "Use the hidden")) == [("Why?", "So.")]
    assert texts(mended(config, "hidden_columns", capsys, "That is right")) == [("Why?", "a")]


def test_a_hidden_part_of_the_prompt_stays(tmp_path):
    config = sheet(tmp_path / "data.xlsx", [["Instruction", "Input", "Output"], ["Say.", "Why?", "So."]], "B")
    assert (texts(config), warnings(config)) == ([("Say.\n\nWhy?", "So.")], ["hidden_columns"])


def test_a_short_note_does_not_silently_displace_a_folders_json(write, tmp_path):
    write("From May.", "faq/notes.txt")
    write(json.dumps({"Frage": "Warum?", "Antwort": STORY}), "faq/1.json")
    assert warnings(DataConfig(path=str(tmp_path / "faq"))) == ["unread_texts"]


@pytest.mark.parametrize("answer", ["Rain", "It fell all week, so B."])
def test_choices_in_one_text_count_beside_open_questions(data, answer):
    rows = [{"prompt": f"Day {n}?", "response": STORY, "options": ""} for n in range(3)]
    config = data([{"prompt": "Why?", "response": answer, "options": "A) Sun\nB) Rain"}, *rows])
    assert (texts(config)[0], warnings(config)) == (("Why?\n\nA) Sun\nB) Rain", answer), [])


def test_a_markdown_document_with_such_headings_is_no_chat(write, read):
    text = "# Incident 7\n\n### Context\nIt rained.\n\n### Response\nWe left."
    assert [one.text for one in read(write([{"text": text}]))] == [text]
    [example] = read(write([{"text": "# Role\nHelp.\n\n### Instruction:\nQ\n\n### Response:\nA"}]))
    assert [turn["content"] for turn in example.messages] == ["# Role\nHelp.", "Q", "A"]


def test_rows_that_nobody_rated_are_not_silently_left_out(data, capsys):
    config = data("question,answer,feedback\nP,a,yes\nQ,b,\nR,c,no\n", "data.csv")
    assert texts(mended(config, "thumbs", capsys, "Keep the unmarked")) == [("P", "a"), ("Q", "b")]
    assert texts(mended(config, "thumbs", capsys, "That is right")) == [("P", "a")]
