"""Faults from public bug reports, planted in tiny models, to score the diagnosis on mistakes that others made.

    python -m benchmarks.reports [--only NAME ...] [--keep FOLDER] [--build-only]

The cases were written without sight of the diagnosis, and their truths were fixed before it first ran on them.
They are model-labelled: a language model read each report, re-created its mistake and wrote down the truth.
The credit for finding each mistake belongs to the people in the report that the case links to.
"""
