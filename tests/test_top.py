import asyncio

from textual.widgets import DataTable, Static

from rigd_tui.app import Dashboard


def test_top_follows_the_rig_and_marks_stale_data(start):
    rig = start(config='[[gpu]]\nid = "01:00.0"\nname = "[red]left"')
    app = Dashboard(rig.client)

    def first_row():
        table = app.query_one("#cards", DataTable)
        return [str(cell) for cell in table.get_row_at(0)] if table.row_count else []

    async def until(pilot, probe):
        for _ in range(300):
            if probe():
                return
            await pilot.pause(0.1)
        raise AssertionError(first_row())

    async def use():
        async with app.run_test(size=(120, 30)) as pilot:
            await until(pilot, lambda: "25/350 W" in first_row())
            assert first_row()[1] == "[red]left"
            assert "SIMULATED" in str(app.query_one("#title", Static).render())
            rig.json("power", "set", "240")
            await until(pilot, lambda: "25/240 W" in first_row())
            rig.stop()
            await until(pilot, lambda: "STALE" in str(app.query_one("#title", Static).render()))
            await pilot.press("q")

    asyncio.run(use())
    assert app.return_code == 0
