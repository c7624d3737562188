"""Keys and clicks on the dashboard, against a real daemon."""

import os
import re
import signal
import subprocess

import pytest

from rigd.client import Client
from support.dashboard import dashboard, piloted
from support.harness import BIN, SCRIPTS, assert_refused, environment, eventually, until
from support.terminal import Terminal

DOTS = "[\u2801-\u28ff]"
CIRCUIT = """
[[circuit]]
name = "garage"
volts = 120
amps = 10
"""


def cards_in_view(viewer):
    return [int(found[1]) for line in viewer.lines if (found := re.match(r"..\s+(\d+)  0000:", line))]


@pytest.mark.preload("torch")
@pytest.mark.parametrize("size", [(120, 40), (80, 24)])
@piloted
async def test_a_jobs_progress_and_loss_curve_are_shown(rig, size):
    rig.json("run", "-d", SCRIPTS / "losses.py", "--gpus", 2, "--", "divided", 0.7)
    async with dashboard(rig.client, size) as viewer:
        await viewer.press("5")
        await viewer.until(lambda: re.search(r"running .* \d\.\d{3}", viewer.text))
        await viewer.sees("Loss ─", "step 1", "of 12", "Time left   about")
        await viewer.until(lambda: re.search(DOTS, viewer.text))


@piloted
async def test_28_cards_fit_with_circuits_jobs_and_health_and_a_sick_one_is_marked(start, stranger):
    card = '[[card]]\nbus_id = "{:02x}:00.0"\nmodel = "RTX 3090"\nlink = "gen4 x4"\n'
    rig = start(
        "".join(map(card.format, range(1, 29))) + 'unsupported = ["temperature"]\n',
        CIRCUIT.replace("10", "60"),
    )
    rig.submit(until("end"), "2,", name="nightly")
    async with dashboard(rig.client) as viewer:
        await viewer.sees("SIMULATED", "garage", "Nothing is wrong", "1 nightly")
        assert cards_in_view(viewer) == list(range(28))
        assert "29°" in viewer.row("0000:01:00.0")
        # Its temperature is unknown, and an idle card on a circuit drops to its floor.
        await viewer.until(lambda: re.search(r" - +25/100", viewer.row("0000:1c:00.0")))

        rig.sim("xid", 20, 79)
        rig.sim("link", 5, "gen4 x1")
        await viewer.until(lambda: "✖ 20" in viewer.text and "▲  5" in viewer.text)
        assert "<G4x4" in viewer.row("▲  5")

        rig.occupy(9, stranger.pid)
        await viewer.sees("foreign")
        await viewer.click("MEM")
        await viewer.press("S")
        await viewer.until(lambda: cards_in_view(viewer)[0] == 9 and cards_in_view(viewer)[-1] == 20)
        await viewer.press("slash", *"night", "enter")
        await viewer.until(lambda: cards_in_view(viewer) == [2])
        await viewer.press("escape")
        await viewer.until(lambda: len(cards_in_view(viewer)) == 28)

        await viewer.click("0000:0a:00.0", times=2)
        await viewer.sees("Card 9", f"{stranger.pid} sleep", "power cap", "PCIe replays")
        await viewer.press("escape")
        await viewer.pilot.resize_terminal(80, 24)
        await viewer.press("end")
        await viewer.until(lambda: "✖ 20" in viewer.row("▌") and "q Quit" in viewer.lines[-1])


@piloted
async def test_graphs_open_with_the_daemons_history(rig, stranger):
    rig.occupy(1, stranger.pid)

    def history():
        return rig.client.call("GET", "history", gpus="1", seconds=30)["gpus"][0]

    eventually(lambda: history()["pcie_rx_gb_per_s"][-1] and history()["power_w"].count(345) >= 3)
    stranger.kill()
    eventually(lambda: history()["power_w"][-1] == 25)
    assert history()["power_w"][0] is None  # That second was before the daemon started.
    async with dashboard(rig.client) as viewer:
        await viewer.until(lambda: viewer.text.count("400┤") == 4)
        await viewer.press("down", "enter")
        await viewer.sees("Card 1", "PCIe, GB/s")
        top_of_load = viewer.lines.index(viewer.row("Load, %")) + 1
        await viewer.until(lambda: re.search(f"100┤ +{DOTS}", viewer.lines[top_of_load]))
        await viewer.press("z", "right")
        await viewer.sees("Card 2", "10min")


@piloted
async def test_graphs_zoom_to_a_month_move_back_and_share_one_scale(start):
    card = '[[card]]\nbus_id = "0{}:00.0"\nmodel = "{}"\nlink = "gen4 x4"\n'
    rig = start(
        card.format(1, "RTX 4090") + card.format(2, "RTX 3060"), "[fans]\ncurve = [[50, 30], [80, 100]]"
    )
    rig.sim("history")
    async with dashboard(rig.client) as viewer:
        await viewer.press("Z")
        await viewer.sees("30d", "↻", "✖", "━")
        assert viewer.text.count("500┤") == 2  # The card of 170 W has the scale of the one of 450 W.
        await viewer.press("Z", "Z", "[", "2")
        await viewer.sees(
            "graphs end", "1d", "Memory, GiB", "Fan, %", "Fan curve", "30% at 50°, 100% at 80°", "●"
        )
        await viewer.press("escape")
        await viewer.until(lambda: "graphs end" not in viewer.text and "Fan curve" in viewer.text)


@piloted
async def test_a_key_signals_a_process_only_after_a_question(rig):
    with subprocess.Popen(["sleep", "170"]) as process:
        rig.occupy(2, process.pid)
        async with dashboard(rig.client, (80, 24)) as viewer:
            await viewer.press("7")
            await viewer.sees("sleep 170", "7.8 GiB")
            await viewer.press("X")
            await viewer.sees(f"Send SIGKILL to process {process.pid}, sleep")
            await viewer.press("escape", "x")
            await viewer.sees("Send SIGTERM")
            assert process.poll() is None
            await viewer.press("y")
            await viewer.sees("No process is using a card")
    assert process.returncode == -signal.SIGTERM


@piloted
async def test_no_signal_goes_to_a_later_process_with_the_same_pid(rig, stranger):
    class ListsAnEarlierProcess(Client):
        def call(self, method, path, body=None, **query):
            answer = super().call(method, path, body, **query)
            for process in answer["processes"] if path == "ps" else ():
                process["start_ticks"] -= 1
            return answer

    rig.occupy(0, stranger.pid)
    async with dashboard(ListsAnEarlierProcess(str(rig.socket))) as viewer:
        await viewer.press("7")
        await viewer.sees("sleep 170")
        await viewer.press("X", "y")
        await viewer.told("nothing was sent")
    assert stranger.poll() is None


@piloted
async def test_a_cap_shows_its_effect_before_it_is_applied(start):
    rig = start(config=CIRCUIT)
    before_w = rig.true_limits_w()
    async with dashboard(rig.client) as viewer:
        await viewer.press("4", "c", *"lots")
        await viewer.sees("is no power limit")
        await viewer.press("enter", "ctrl+u", *"240")
        await viewer.sees("would get 216 W and not 240 W", "!1,067 W", "cannot be met")
        await viewer.press("ctrl+u", *"180")
        await viewer.until(lambda: re.search(r"960 W +800 W +800 W +960 W", viewer.text))
        assert rig.true_limits_w() == before_w and not rig.events("limit")
        await viewer.press("enter")
        await viewer.told("4 cards are set")
        assert [cap["ceiling_w"] for cap in rig.column("cap")] == [180] * 4
        await viewer.press("r", "y")
        await viewer.until(lambda: [cap["ceiling_w"] for cap in rig.column("cap")] == [350] * 4)


def test_a_preview_is_what_busy_cards_then_get(start, stranger):
    rig = start(config=CIRCUIT)
    asked = {"limit": "150 W", "gpus": "0-1"}
    foreseen = rig.client.call("POST", "power/preview", asked)
    rig.client.call("PUT", "power", asked)
    for index in range(4):
        rig.occupy(index, stranger.pid)
    assert [card["busy_w"] for card in foreseen["gpus"]] == [150, 150, 282, 282]
    eventually(lambda: rig.true_limits_w() == [150, 150, 282, 282])
    eventually(lambda: rig.status()["circuits"][0]["allocated_w"] == foreseen["circuits"][0]["after_w"])


@piloted
async def test_a_log_redraws_in_place_and_jobs_are_cancelled_and_retried_only_when_confirmed(rig):
    bar = f"printf 'epoch %s%%' 10; {until('more')}; printf '\\repoch %s%%' 60; {until('end')}"
    first = rig.submit(f"seq 200000; {bar}", "all", name="trainer")
    rig.submit("true", name="second")
    async with dashboard(rig.client) as viewer:
        await viewer.press("5")
        await viewer.sees("200000", "epoch 10%", "behind job 1")
        rig.write("more", "")
        await viewer.sees("epoch 60%")
        assert "epoch 10%" not in viewer.text

        await viewer.press("r", "y")
        await viewer.told("running")
        await viewer.press("down", "h")
        await viewer.until(lambda: "held" in viewer.row("second"))
        await viewer.press("up", "c")
        await viewer.sees("Cancel job 1, trainer")
        await viewer.press("enter")  # the harmless button has the focus
        await viewer.until(lambda: "Cancel job" not in viewer.text)
        assert not rig.job(first)["cancelling"]
        await viewer.press("c", "y")
        await viewer.until(lambda: "cancelled" in viewer.row("▌") and "trainer" in viewer.row("▌"))
        await viewer.press("r")
        await viewer.click("Retry it")
        await viewer.until(lambda: rig.job(first)["attempt"] == 2)


def test_the_tail_of_a_log_starts_at_a_line(rig):
    rig.ended(job_id := rig.submit("seq 1000"))
    for tail_bytes, expected in ((9, b"999\n1000\n"), (8, b"1000\n"), (0, b"")):
        assert b"".join(rig.client.stream(f"jobs/{job_id}/log", tail_bytes=tail_bytes)) == expected


@piloted
async def test_names_and_logs_are_text(start):
    rig = start(config='[[gpu]]\nid = "01:00.0"\nname = "[b]x[/nope]"')
    rig.submit(r"printf '\033]0;title\007 \033[31m[red]hot[/]\n'", name="[@click=app.quit]\x1b[2J")
    async with dashboard(rig.client, notifications=True) as viewer:
        await viewer.sees("[b]x[/nope]")
        await viewer.press("d")
        await viewer.sees("Drain card 0 ([b]x[/nope])?")
        await viewer.press(*"[/i]", "enter")
        await viewer.sees("card 0 ([b]x[/nope]): drained", "[/i]")
        await viewer.press("5")
        await viewer.sees(r"[@click=app.quit]\x1b[2J", r"\x1b]0;title\x07 [red]hot[/]")
        assert "\x1b" not in viewer.text
        await viewer.press("ctrl+p", *"nope")
        await viewer.sees("Open card 0 ([b]x[/nope])")
        await viewer.press("enter")
        await viewer.sees("Card 0 ([b]x[/nope])")


@piloted
async def test_a_finding_leads_to_its_card_and_a_refusal_shows_the_reason(rig):
    rig.sim("link", 2, "gen4 x1")
    rig.sim("lost", 3)
    async with dashboard(rig.client) as viewer:
        await viewer.click("Health")
        await viewer.sees("Advice", "▲ link", "✖ lost")
        await viewer.click("✖ lost")
        await viewer.press("u", "y")
        await viewer.told("It has to answer first; reboot.")
        await viewer.click("▲ link")
        await viewer.sees("reseat or swap its riser")
        await viewer.press("i", "y")
        await viewer.until(lambda: rig.column("fan_percent")[2] == 100)
        await viewer.press("a", "y")
        await viewer.until(lambda: "▲ link" not in viewer.text and "is accepted as right" in viewer.text)


@piloted
async def test_the_card_page_has_the_history_of_the_card_and_its_slot(rig):
    rig.sim("xid", 0, 79)
    eventually(rig.findings)
    rig.sim("swap", "0,1")
    rig.stop()
    rig.start().sim("xid", 0, 79)
    async with dashboard(rig.client, (200, 70)) as viewer:
        await viewer.press("2")
        await viewer.sees("Card and slot so far", "stayed with the slot", "moved here")


@piloted
async def test_a_bench_shows_its_progress_and_then_its_figures(start):
    rig = start("mixed7")
    async with dashboard(rig.client) as viewer:
        await viewer.press("3")
        await viewer.sees("shared by 5 cards", "Nothing has been measured")
        await viewer.click("card 3")
        await viewer.press("B", "y")
        await viewer.until(lambda: re.search(r"─ +\d+%  \w", viewer.text))
        await viewer.told("Bench: done")
        await viewer.until(lambda: re.search(r"3\.9 +3\.[12]", viewer.row("card 3")))


@piloted
async def test_it_marks_stale_data_answers_keys_meanwhile_and_reconnects(rig):
    async with dashboard(rig.client) as viewer:
        os.kill(rig.process.pid, signal.SIGSTOP)
        try:
            await viewer.press("4", "question_mark")
            await viewer.sees("Symbols")
            await viewer.press("escape")
            await viewer.sees("Budgets", "STALE", "does not answer")
        finally:
            os.kill(rig.process.pid, signal.SIGCONT)
        await viewer.until(lambda: "STALE" not in viewer.text)
        rig.stop()
        await viewer.sees("STALE", "no daemon is listening", "25/350")
        rig.start().json("power", "set", "240")
        await viewer.until(lambda: "STALE" not in viewer.text and "25/240" in viewer.text)
        await viewer.press("6")
        await viewer.sees("set the limit of all cards to 240 W")
        dark = next(iter(viewer.strips[3])).style.bgcolor.triplet
        await viewer.press("t")
        await viewer.until(lambda: sum(next(iter(viewer.strips[3])).style.bgcolor.triplet) > sum(dark) + 300)


@pytest.mark.parametrize("coloured", [True, False])
def test_top_in_a_terminal_honours_no_color(rig, coloured):
    env = rig.env(**{} if coloured else {"NO_COLOR": "1"})
    with Terminal([BIN / "rigctl", "top"], env) as terminal:
        terminal.wait_for("0000:04:00.0")
        terminal.type("q")
        assert terminal.finish() == 0
    assert bool(re.search(r"\x1b\[(\d+;)*([34][0-8]|9[0-7])(;\d+)*m", terminal.output)) == coloured


def test_top_refuses_a_pipe(rig):
    assert_refused(rig.ctl("top"), 2, "needs a terminal")
    assert_refused(rig.ctl("demo", "--top"), 2, "needs a terminal")


@pytest.mark.slow
def test_the_demo_opens_on_a_busy_rack_with_a_fault_and_leaves_nothing(folder):
    with Terminal([BIN / "rigctl", "demo", "--top"], environment(TMPDIR=str(folder))) as terminal:
        for words in ("SIMULATED", "llama-8b-sft", "<G4x4"):
            terminal.wait_for(words, timeout_s=120)
        terminal.type("q")
        assert terminal.finish() == 0
    eventually(lambda: subprocess.run(["pgrep", "-f", str(folder)]).returncode == 1, 10)
    assert not list(folder.glob("rigd-demo-*"))


@piloted
async def test_a_large_screen_has_fans_clocks_and_the_host_and_a_small_one_a_whole_log(start):
    rig = start(config='[[schedule]]\nfrom = "0:00"\nto = "0:00"\nlimit = 160')
    rig.ended(rig.submit("seq 101 130"))
    async with dashboard(rig.client, size=(200, 50)) as viewer:
        await viewer.sees("FAN", "MHz", "host CPU", "all week, caps are at most 160 W")
    async with dashboard(rig.client, size=(80, 24)) as viewer:
        await viewer.press("5")
        await viewer.sees("succeeded")
        await viewer.press("enter")
        await viewer.sees(*map(str, range(112, 131)))
