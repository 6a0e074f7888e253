"""Time streamlda beside its peers and the hardware's limit, as ratios from one run."""

import argparse
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import streamlda as sl
from benchmarks import (
    access_log,
    arrays,
    cubes,
    deployment,
    family,
    files,
    flexible,
    interfaces,
    large,
    models,
    processes,
    quality,
    results,
    sweep,
    verbs,
    words,
)
from benchmarks.workloads import LABEL, Workloads, mixed_chunk

GROUPS = {
    "arrays": arrays.fit,
    "predict": arrays.predict,
    "qda": arrays.qda,
    "partial_fit": arrays.partial_fit,
    "solve": arrays.solve,
    "iris": arrays.iris,
    "small_integers": arrays.small_integers,
    "traces": arrays.traces,
    "parquet": files.parquet,
    "zarr": files.zarr_store,
    "text": files.text,
    "mixed": files.mixed,
    "decoding": verbs.decoding,
    "verbs": verbs.verbs,
    "start_up": processes.start_up,
    "memory": processes.memory,
    "cluster": processes.cluster,
    "sparse": models.sparse,
    "fashion": models.fashion,
    "words": words.words,
    "quality": quality.suite,
    "further_tables": quality.further_tables,
    "flexible": flexible.speed,
    "all_rows": flexible.all_rows,
    "family_memory": family.memory,
    "wide": models.wide,
    "cross_validate": models.cross_validation,
    "sweep": sweep.sweep,
    "interfaces": interfaces.interfaces,
    "long_log": large.long_log,
    "many_files": large.many_files,
    "many_features": large.many_features,
    "cube": cubes.cube,
    "one_row": deployment.one_row,
    "live": deployment.live,
    "access_log": access_log.access_log,
}


def group_names(text):
    names = text.split(",")
    if unknown := [name for name in names if name not in GROUPS]:
        raise argparse.ArgumentTypeError(
            f"no group {unknown[0]!r}; choose from {', '.join(GROUPS)}"
        )
    return names


def file_to_write(text):
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder of {text} does not exist")
    return Path(text)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="tiny sizes, to check that everything still runs")
    add("--only", type=group_names, metavar="NAME,...", help=f"groups: {', '.join(GROUPS)}")
    add("--json", type=file_to_write, metavar="FILE", help="save the results")
    add("--chart", type=file_to_write, metavar="FILE", help="draw the ratios as an SVG")
    add("--data", type=Path, metavar="DIR", help="keep the generated files (7 GB) here for reuse")
    add("--replay", type=Path, metavar="FILE", help="show a saved run again; measure nothing")
    return parser.parse_args()


def compile_loops():
    """Keep Numba's loading and compiling out of the first row's time."""
    table = mixed_chunk(10_000, 0)
    sl.QDA().fit(table, LABEL).predict(table[:100])


def measure(names, workloads):
    """Return the results, and the groups that failed or gave a wrong answer."""
    found, failed = [], []
    for name in names:
        start = time.perf_counter()
        print(results.heading(name), flush=True)
        try:
            for result in GROUPS[name](workloads):
                found.append(result)
                print(result.line(judged=not workloads.quick), flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"({time.perf_counter() - start:.0f} s)")
    return found, failed


def main():
    options = parse_arguments()
    # Both sides have things to say about the odd shapes that they are given here.
    warnings.simplefilter("ignore", UserWarning)
    if options.replay:
        run = results.Run.load(options.replay)
        print(run.machine, results.heading("all"), sep="\n")
        print(*(result.line(judged=not run.quick) for result in run.results), sep="\n")
    else:
        print(machine := results.describe_machine())
        compile_loops()
        with tempfile.TemporaryDirectory(prefix="streamlda-benchmarks-") as scratch:
            workloads = Workloads(options.data or Path(scratch), Path(scratch), options.quick)
            run = results.Run(machine, options.quick, *measure(options.only or GROUPS, workloads))
    print(f"\n{run.summary()}")
    if options.json:
        run.save(options.json)
    if options.chart:
        from benchmarks.chart import draw

        draw(run, options.chart)
    return 1 if run.failed else 0


if __name__ == "__main__":
    sys.exit(main())
