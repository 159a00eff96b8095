import json
from html.parser import HTMLParser

from max_evol.tools.failure import Failure
from max_evol.tools.report import page
from max_evol.tools.report.result import Check, DoomLoop, Repair, Result

TEXT = '</pre><img src="x">&amp; {{ 6 * 7 }} \udcff'


def test_text_stays_text():
    failure = Failure("lint", "lint", TEXT, TEXT, 3, {TEXT: TEXT})
    result = Result(
        status="failed",
        command="port",
        source=TEXT,
        name=TEXT,
        failure=failure,
        sizes=(TEXT,),
        checks=(Check(case=TEXT, output=TEXT, run="device", error=None, tolerance=1, used=0.5),),
        dropped={TEXT: TEXT},
        repairs=(Repair(target="gpu", mutation=TEXT, failure=failure),),
        doom_loops=(DoomLoop(pattern="repeat", attempt=2, action="plan", detail=TEXT),),
        notes=(TEXT,),
        versions={TEXT: TEXT},
    )
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(page.render(result, TEXT).encode().decode())
    assert not {"img", "script", "link"} & set(tags)
    assert "".join(texts).count(TEXT[:-1]) >= 15
    assert json.loads(result.to_json())["source"] == TEXT


def test_result_json_is_strict_json():
    check = Check(case="a", output="b", run="device", error=float("inf"), tolerance=1, used=0.5)
    text = Result(status="checked", command="port", source="a.py", checks=(check,)).to_json()
    assert json.loads(text)["checks"][0]["error"] is None
