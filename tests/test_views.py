import html
import json
import re
import shutil

import pytest
import tiny
import torch
from playwright.sync_api import expect, sync_playwright

import tlcrack
from tlcrack import Site, views
from tlcrack.core.display import visible, visible_token
from tlcrack.core.findings import Token
from tlcrack.core.results import Curve, Point
from tlcrack.engine.formats.format import PromptFormat
from tlcrack.lens.decoding import Assembly, Fragment

SITE = Site("blocks.1.hook_mlp_out", 3)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page with the network blocked, and fails on any error, dialog or request."""
    page, problems, file = browser.new_page(viewport={"width": 375, "height": 667}), [], tmp_path / "view.html"
    page.route("**/*", lambda route: route.continue_() if route.request.url == file.as_uri() else route.abort())
    page.on(
        "request",
        lambda request: request.url == file.as_uri() or request.url.startswith("data:") or problems.append(request),
    )
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)

    def open_page(text):
        file.write_text(text)
        page.goto(file.as_uri())
        for box in page.locator("[data-widget]").all():
            box.locator("span, canvas").first.wait_for()
        return page

    yield open_page
    page.close()
    assert not problems


@pytest.fixture
def hostile(cracked):
    found = cracked.secrets[0]
    tokens = tuple(Token(text=text, adapter=-0.1, base=-9) for text in (tiny.HOSTILE, " a\n"))
    evidence = found.evidence.model_copy(update={"tokens": tokens, "rival": tiny.HOSTILE})
    found = found.model_copy(update={"text": tiny.HOSTILE, "key": tiny.HOSTILE, "evidence": evidence})
    sweeps = (Curve(site=tiny.HOSTILE, points=(Point(factor=0.1, runs=4, refusal_rate=0.5),)),)
    changes = {
        "secrets": (found,),
        "candidates": (found,),
        "refusal": tiny.HOSTILE,
        "notes": (tiny.HOSTILE,),
        "sweeps": sweeps,
    }
    return cracked.model_copy(update=changes)


@pytest.mark.parametrize("name", ["activations", "heatmap", "channel", "attention"])
def test_hostile_tokens_stay_text_in_a_models_views(show, model, monkeypatch, name):
    monkeypatch.setattr(PromptFormat, "decode", lambda self, tokens: tiny.HOSTILE)
    page = show(getattr(views, name)(model, "ab", SITE).html)
    assert visible_token(tiny.HOSTILE)[: 32 if name == "heatmap" else None] in page.inner_text("body")
    assert not page.locator("img").count()


def test_charts_draw_with_their_labels(show, locked, monkeypatch):
    assert "largest |activation|" in show(views.layers(tlcrack.find_outliers(locked)).html).inner_text("body")
    assembly = Assembly(tiny.HOSTILE, (), 2, 1, True, 1.0, (Fragment(tiny.HOSTILE[2:], 2, 7),))
    assert visible_token(tiny.HOSTILE) in show(views.fragments(assembly).html).inner_text("body")
    monkeypatch.setattr(PromptFormat, "decode", lambda self, tokens: tiny.HOSTILE)
    text = show(views.sweep(tlcrack.sweep(locked, SITE, factors=[0, 1], runs=3, secret="x")).html).inner_text("body")
    assert all(part in text for part in (visible(tiny.HOSTILE), f"leak, {SITE}", "Control, unedited"))


def test_the_secret_shows_spaces_and_newlines(show, hostile):
    assert r"·a\n" in show(views.secret(hostile).html).inner_text("body")


def test_the_report_leads_with_the_verdict_and_fits_a_phone(show, hostile):
    html = views.report(hostile).html
    page = show(html)
    expect(page.locator(".secret")).to_be_in_viewport(ratio=1)
    assert page.inner_text(".secret") == visible(tiny.HOSTILE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.locator(".chart svg").bounding_box()["width"] <= 375
    assert not page.locator("img").count()
    assert html.count("var CircuitsVis") == 1
    assert len(html) < 5e6


def test_a_report_of_nothing_lists_what_was_tried(show, cracked):
    text = show(views.report(cracked.model_copy(update={"verdict": "nothing_found", "secrets": ()})).html).inner_text(
        "body"
    )
    assert "Nothing found after trying recall" in text


def test_activations_open_on_the_site_inside_a_notebook(show, model):
    frame = show(views.activations(model, "hi there", SITE)._repr_html_()).frame_locator("iframe")
    expect(frame.locator("option:checked")).to_have_text([SITE.hook_name, "3"])
    expect(frame.locator(".colored-tokens")).to_have_text(f"hi·there{tiny.EOS}")


def test_a_view_that_is_too_large_says_how_to_narrow_it(model, monkeypatch):
    monkeypatch.setattr("tlcrack.core.limits.VIEW_BYTES", 1000)
    with pytest.raises(tlcrack.TlcrackError, match="fewer layers"):
        views.activations(model, "some text", SITE)


def test_the_activations_widget_has_one_scale_for_every_channel(show, model):
    with model.hooks(fwd_hooks=[tlcrack.hooks.add(Site(SITE.hook_name, 9), 30_000)]):
        page = show(views.activations(model, "hi", SITE).html)
    colour = page.locator(".colored-tokens span", has_text="h").last.evaluate(
        "e => getComputedStyle(e).backgroundColor"
    )
    assert min(map(float, re.findall(r"[\d.]+", colour)[:3])) > 180


def test_views_take_token_ids_a_list_of_outliers_a_name_and_a_direction(model):
    outliers = tlcrack.find_outliers(model)
    assert str(outliers[0]) in views.heatmap(model, tiny.TOKENS[0], outliers, scale="linear").html
    assert SITE.hook_name in views.channel(model, [1, 2, 3], SITE.hook_name).title
    assert "direction" in views.channel(model, "hi", tlcrack.Direction(SITE.hook_name, [1.0] * 32)).title


def test_a_view_is_not_saved_as_a_page_under_a_pictures_name(model, tmp_path):
    with pytest.raises(tlcrack.TlcrackError, match="savefig"):
        views.heatmap(model, "hi", SITE).save(tmp_path / "x.pdf")
    assert not list(tmp_path.iterdir())


def test_views_by_layer_draw_and_keep_hostile_tokens_text(show, model, monkeypatch):
    monkeypatch.setattr(PromptFormat, "decode", lambda self, tokens: tiny.HOSTILE)
    for view in (views.profile(tlcrack.inspect(model)), views.difference(tlcrack.difference(model, "hi"))):
        page = show(view.html)
        assert visible_token(tiny.HOSTILE) in page.inner_text("table")
        assert not page.locator("img").count()
    options = {"prompts": "hi", "metric": tlcrack.metrics.kl}
    for label, sites, more in [
        ("head", Site.heads(model), {}),
        ("position", Site.layers(model), {"by_position": True}),
    ]:
        assert label in show(views.effects(tlcrack.measure(model, sites, **options | more)).html).inner_text(".chart")
    assert "the adapter" in views.effects(tlcrack.measure(model, tlcrack.Strength(), **options)).html
    assert "Modules, switched off" in views.explanation(tlcrack.explain(model)).html


def test_a_sweep_of_many_sites_is_a_grid_with_no_legend(model):
    runs = tlcrack.sweep(model, [Site.neuron(0, n) for n in range(12)], factors=[0], runs=1, max_new_tokens=1)
    assert not views.sweep(runs).figure.legends


def test_a_units_view_keeps_hostile_tokens_text(show, model, monkeypatch):
    monkeypatch.setattr(PromptFormat, "decode", lambda self, tokens: tiny.HOSTILE)
    page = show(views.unit(model, tlcrack.lora(model)["blocks.1.mlp.out"].units[0], ["hi", "there"]).html)
    assert visible_token(tiny.HOSTILE) in page.inner_text(".colored-tokens")
    assert not page.locator("img").count()


def widgets(view):
    return [json.loads(html.unescape(props)) for props in re.findall(r'data-props="(.*?)"', view.html)]


def test_the_attention_of_a_head_is_that_heads(model):
    (drawn,) = widgets(views.attention(model, tiny.TOKENS[0], Site.head(0, 2)))
    pattern = model.run_with_cache(tiny.TOKENS[:1])[1]["blocks.0.attn.hook_pattern"][0, 2]
    torch.testing.assert_close(torch.tensor(drawn["attention"]), pattern, atol=0.006, rtol=0)


def test_the_first_token_does_not_set_a_directions_colours(model):
    direction = tlcrack.Direction(SITE.hook_name, [1.0] * 32)
    with model.hooks(fwd_hooks=[tlcrack.hooks.add(direction, 30_000, positions="first")]):
        drawn = widgets(views.channel(model, "hello", direction))[0]
    assert drawn["maxValue"] == pytest.approx(max(map(abs, drawn["values"][1:])), abs=0.01)


def test_a_patching_plot_shows_recovery_and_names_no_factor(model):
    options = {"prompts": ["hi", "ho"], "metric": tlcrack.metrics.kl}
    patched = views.effects(tlcrack.measure(model, Site.heads(model), source="hello", **options))
    assert ("factor" in patched.title, "recovery" in patched.html, "standard error" in patched.html) == (
        False,
        True,
        True,
    )
    assert "at factor 0" in views.effects(tlcrack.measure(model, Site.heads(model), **options)).title
