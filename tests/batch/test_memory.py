import os
import sys

import pytest

from tests.batch import kills

pytestmark = pytest.mark.soak
LAYOUTS = os.environ.get("JAXAUDIO_BATCH_LAYOUTS", "parquet").split(",")
ROWS = int(os.environ.get("JAXAUDIO_BATCH_ROWS", 50_000))


def peak_mib(count, layout, folder):
    manifest = kills.write_table(folder / f"{count}.parquet", kills.numbered_rows(count))
    with kills.start_job(manifest, folder / str(count), layout=layout, pause=0, show_peak=True) as job:
        *_, done, peak = job.stdout
    assert (job.returncode, int(done)) == (0, count)
    return int(peak) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ten_times_the_rows_take_no_more_memory(layout, tmp_path):
    few, many = (peak_mib(count, layout, tmp_path) for count in (ROWS // 10, ROWS))
    print(f"{layout}: {few:.0f} MiB, then {many:.0f} MiB")
    assert many <= 1.2 * few
