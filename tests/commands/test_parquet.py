"""`whynan export --to parquet`, read by DuckDB with the queries and columns of docs/parquet.md."""

import math
import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
from harness import REFERENCE, TESTS, TIMEOUT, command, reporting, script

pytestmark = pytest.mark.xdist_group("parquet")
PAGE = (TESTS.parent / "docs/parquet.md").read_text()
VIEWS, *QUERIES = re.findall(r"```sql\n(.*?)```", PAGE, re.S)
LONG_RUN = 80_000  # ops, which are more than one batch

PROGRAM = f"""
    import collections, os, sys, whynan

    class Head(nn.Module):
        def forward(self, x):
            return x.sqrt()

    class Batches(torch.utils.data.Dataset):
        def __init__(self, scales):
            self.scales = scales

        def __len__(self):
            return len(self.scales)

        def __getitem__(self, step):
            return torch.ones(2, 4) * self.scales[step]

    def train(scales, workers):
        model = nn.Sequential(collections.OrderedDict(embed=nn.Linear(4, 3, bias=False), head=Head()))
        nn.init.ones_(model.embed.weight)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for batch in torch.utils.data.DataLoader(Batches(scales), None, num_workers=workers):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()

    for rank, scales in enumerate([(1, 1, 1), (1, 100, 1), (1, 2, -1)]):
        os.environ["RANK"] = str(rank)
        with whynan.watch(out=f"job/node{{rank}}", level="full" if rank == 2 else "ops"):
            train(scales, workers=int(rank == 1))

    os.environ["RANK"] = "0"
    with whynan.watch(out="long"):
        x = torch.zeros(1)
        for _ in range({LONG_RUN}):
            x.add_(1)
    with whynan.watch(out="odd"):
        layers = nn.Sequential(collections.OrderedDict([("größe", Head())]))
        layers(torch.ones(2))
        whynan._core.recorder.unwatched("a blind spot", False)
    assert "pyarrow" not in sys.modules
"""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    # A file's name need not be UTF-8.
    path = script(PROGRAM, folder / os.fsdecode(b"tr\xffin.py"))
    subprocess.run([sys.executable, path], cwd=folder, check=True, timeout=TIMEOUT)
    return folder


def export(*paths, out="tables", **options):
    return command("export", *paths, "--to", "parquet", "-o", out, **options)


def tables(folder="."):
    """A function from a query to its rows."""
    database = duckdb.connect(config={"file_search_path": str(folder), "threads": 1})
    database.execute(VIEWS)
    return lambda query: database.execute(query).fetchall()


@pytest.fixture(scope="module")
def job(traces):
    outcome = export(*sorted(traces.glob("job/*")), out=traces / "tables")
    assert outcome.status == 0, outcome
    return tables(traces)


def test_the_queries_of_the_page(job):
    first_nans, outliers, history = map(job, QUERIES)
    assert first_nans == [(2, 2, "sqrt", "forward", "head", "return x.sqrt()")]
    assert outliers == [(1, 1, "embed", 400, 8), (1, 1, "head", 20, pytest.approx(math.sqrt(8)))]
    assert history == [(0, 4, 4), (1, 8, 8), (2, -4, 4)]


def test_the_page_has_every_column_and_its_type(job, traces):
    types = {"text": "string", "integer": "int64", "double": "double", "boolean": "bool", "list": "list"}
    sections = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#)", PAGE, re.S | re.M))
    assert sorted(sections) == sorted(os.listdir(traces / "tables"))
    for table, text in sections.items():
        rows = re.findall(r"^\| (`.*?`) \| (\w+) \|", text, re.M)
        listed = [(name.strip("`"), types[kind]) for names, kind in rows for name in names.split(", ")]
        for file in (traces / "tables" / table).rglob("*.parquet"):
            schema = pq.read_schema(file)
            assert [(field.name, str(field.type).partition("<")[0]) for field in schema] == listed
            assert "uint" not in str(schema)
        assert [(pq.read_table(traces / "tables" / table).num_rows,)] == job(f"SELECT count(*) FROM {table}")


def test_the_tables_agree_with_explain(job, traces):
    report = reporting("explain", traces / "job").report
    keys = "rank", "severity", "cause", "op", "phase", "step", "name", "explanation", "fix", "ranks"
    assert job(f"SELECT {', '.join(keys)} FROM findings ORDER BY finding") == [
        tuple(finding[key] for key in keys) for finding in report["findings"]
    ]
    assert job("SELECT isnan(value), shape, index, spread_to FROM findings") == [(True, [2, 3], [0, 0], None)]
    assert job("SELECT count(DISTINCT (process, sequence)) FROM events") == [(report["ops"],)]


def test_a_worker_has_its_own_ids_within_its_rank(job):
    assert job("SELECT rank, forked, ops = events FROM processes ORDER BY ALL") == [
        (0, False, True),
        (1, False, True),
        (1, True, True),
        (2, False, True),
    ]
    joined = "events JOIN sites USING (rank, process, site)"
    assert job(f"SELECT count(*) FROM {joined}") == job("SELECT count(*) FROM events")
    assert job(f"""
        SELECT op, function FROM {joined} JOIN processes USING (rank, process)
        WHERE forked ORDER BY sequence LIMIT 1
    """) == [("ones", "__getitem__")]
    assert job("SELECT count(*) FROM processes WHERE NOT finished") == [(0,)]


def test_unknown_health_is_null(job):
    assert job("""
        SELECT dtype, shape, count, has_nan, largest, nan, positive, min, mean, variance, hash IS NOT NULL
        FROM events JOIN sites USING (rank, process, site)
        WHERE op = 'sqrt' AND phase = 'forward' AND (rank, step) IN ((0, 2), (2, 0), (2, 2))
        ORDER BY rank, step
    """) == [
        ("float32", [2, 3], 6, False, 2, None, None, None, None, None, False),
        ("float32", [2, 3], 6, False, 2, 0, 6, 2, 2, 0, True),
        ("float32", [2, 3], 6, True, 0, 6, 0, None, None, None, True),
    ]


def test_a_long_healthy_run_is_written_in_batches(traces):
    assert (
        export(traces / "long").stdout == f"whynan: exported {LONG_RUN + 1:,} ops and 0 findings to tables\n"
    )
    assert pq.read_metadata("tables/events/rank=0/data.parquet").num_row_groups > 1
    query = tables()
    assert query("SELECT largest FROM events ORDER BY sequence") == [(n,) for n in range(LONG_RUN + 1)]
    assert query("SELECT count(*) FROM events WHERE inputs[1].version = version - 1") == [(LONG_RUN,)]
    assert query("SELECT rank, cause FROM findings") == []


def test_odd_text_and_blind_spots(traces):
    out = os.fsdecode(b"s3:\xff")
    outcome = export(traces / "odd", out=out)
    assert outcome.status == 0 and "a blind spot" in outcome.stderr
    os.rename(out, "tables")
    query = tables()
    [(name, file)] = query("SELECT name, file FROM sites WHERE op = 'sqrt'")
    assert name == "größe" and re.fullmatch(r"tr.+in\.py", Path(file).name)
    gaps = reporting("explain", traces / "odd").report["unwatched"]
    assert query("SELECT what, count FROM unwatched") == [(gap["what"], gap["count"]) for gap in gaps]


def test_lost_events_are_listed(traces):
    shutil.copytree(traces / "job", "job")
    next(Path("job/node2").glob("*.events")).unlink()
    torn = next(Path("job/node0").glob("*.events"))
    os.truncate(torn, torn.stat().st_size - 1)
    outcome = export(Path("job").rename(os.fsdecode(b"j\xffb")))  # which the damage quotes as it is
    query = tables()
    [(damage, _), (absence, count)] = query(
        "SELECT what, count FROM unwatched WHERE what NOT LIKE '%forked%'"
    )
    assert outcome.status == 0 and damage in outcome.stderr and absence in outcome.stderr
    assert f"j\ufffdb/node0/{torn.name}" in damage and "deleted" in absence
    assert query("SELECT sum(ops - events), list(rank ORDER BY rank) FROM processes WHERE events < ops") == [
        (count, [0, 2])
    ]
    assert query("SELECT rank, op FROM findings") == [(2, "sqrt")]


@pytest.mark.parametrize(("dump", "says_how"), [("dump_v1", True), ("dump_v2_CURT_HEALTH", False)])
def test_a_dump_exports_too(dump, says_how):
    assert export(REFERENCE / dump).status == 0
    query = tables()
    found = reporting("explain", REFERENCE / dump).report["findings"][0]
    assert query("""
        SELECT DISTINCT op, has_nan IS NOT NULL
        FROM findings JOIN sites USING (rank, op, name) JOIN events USING (rank, process, site)
        WHERE finding = 0 AND non_finite
    """) == [(found["op"], says_how)]


def test_each_client_of_a_dump_is_a_rank():
    shutil.copytree(REFERENCE / "dump_v1", "dump")
    shutil.copytree(REFERENCE / "dump_v1_two_devices", "dump/client-1")
    assert export("dump").status == 0
    query = tables()
    counts = query("""
        SELECT rank, count(*) FROM events JOIN sites USING (rank, process, site) GROUP BY rank ORDER BY rank
    """)
    assert counts == query("SELECT rank, events FROM processes ORDER BY rank") and counts[1] == (1, 8)


def test_refusals_leave_everything_as_it_was(job, traces):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    shutil.copytree(traces / "tables", "old")
    Path("without").mkdir()
    Path("without/pyarrow.py").write_text("raise ImportError('not here')")
    without = {"PYTHONPATH": "without", "PYTHONDONTWRITEBYTECODE": "1"}
    before, trace = contents(), traces / "long"
    for outcome, message in (
        (export(trace, out="old"), "old: is not empty"),
        (export(trace, out="without/pyarrow.py/x"), "pyarrow.py/x: cannot be written: Not a directory"),
        (export("none"), "none: no such folder"),
        (export(trace, env=without), "(not here): pip install 'whynan[parquet]'"),
        (export(trace, preexec_fn=limit_files), "data.parquet: cannot be written: File too large"),
        (command("export", trace, "other", "--to", "tfdbg2", "-o", "x"), "other: --to tfdbg2 takes only one"),
    ):
        assert outcome.status == 2 and message in outcome.stderr and outcome.stderr.count("\n") == 1, outcome
    assert contents() == before and not os.path.exists("tables")
