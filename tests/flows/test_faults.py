from benchmarks.faults import FAULTS, play


def test_a_slice_of_the_fault_campaign_loses_nothing(tmp_path, family, server):
    struck, lost = play(tmp_path, family, server, 0, FAULTS)
    assert not lost
    assert struck.total() >= 4
