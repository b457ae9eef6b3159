from fuzz_text import CHECKS, fuzz


def test_damaged_files_are_refused_or_read_as_python_reads_them(tmp_path):
    counts = fuzz(tmp_path, seed=0, inputs=600)
    assert all(counts[check.__name__, "read"] > 10 for check in CHECKS)
