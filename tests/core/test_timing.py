"""Phase timing, on a fake clock."""

from ds3l_fast.core import timing


def test_nested_phase_is_not_counted_twice(monkeypatch):
    monkeypatch.setattr(timing.time, "perf_counter", iter([0, 2, 5, 10]).__next__)
    with timing.record_phases() as phase_seconds, timing.measure_phase("steps"), timing.measure_phase("scoring"):
        pass
    monkeypatch.undo()
    assert phase_seconds == {"steps": 7, "scoring": 3}
