import interrupts
import jobs


def test_random_interrupts_lose_nothing_and_strand_nobody(tmp_path):
    source = f"import runpy; runpy.run_path({interrupts.__file__!r}, run_name='__main__')"
    result = jobs.run(tmp_path, 2, f"sys.argv[1:] = ['2000']; {source}")
    assert result.code == 0 and "lost nothing" in result.lines[0], result.err
