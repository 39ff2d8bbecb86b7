"""A native array's own indices lead to the right units, in the client and on the node."""

import subprocess
from itertools import chain

from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.formats.contract import ArraySyntax
from gpulane.formats.numbering import as_ranges
from gpulane.job.model import AsWritten, Job
from gpulane.launch.site import Run
from gpulane.launch.starts import Starts
from gpulane.targets.batch import array
from gpulane.targets.batch.handle import array_indices


@settings(max_examples=60)
@given(
    st.sets(st.integers(1, 40), min_size=1).map(sorted),
    st.sets(st.integers(0, 39)),
    st.integers(1, 50),
    st.sampled_from([ArraySyntax("AT", takes_lists=True), ArraySyntax("AT", lowest=1)]),
)
def test_each_index_is_sent_once_and_stands_for_its_task(indices, failed, size, syntax):
    ranges = tuple((span.start, span.stop, span.step) for span in as_ranges(indices))
    job = Job(array=len(indices), as_written=AsWritten(file_name="job", indices=ranges))
    again = Starts((task, 2) for task in sorted(failed) if task < len(indices))
    run = Run(id="1", token="t", job=job, again=again)
    wanted = [indices[run.start_at(unit)[0]] for unit in range(run.units)]

    parts = array.own_parts(run, size, syntax)
    texts = [each.indices for each in array.arrays(run, parts, "", (), False, syntax.lowest)]
    assert list(chain(*map(array_indices, texts))) == wanted
    assert all(part.count <= size for part in parts)
    assert syntax.takes_lists or "," not in "".join(texts)
    listed = (array_indices(text, syntax.lowest) for text in texts)
    units = chain(*(part.units_at(each) for part, each in zip(parts, listed, strict=True)))
    assert list(units) == list(range(run.units))

    loop = f"for AT in {' '.join(map(str, wanted))}; do echo {array.unit_word(run, syntax)}; done"
    on_node = subprocess.check_output(["sh", "-c", loop], text=True).split()
    assert on_node == [str(unit) for unit in range(run.units)]
