"""Descriptions of calls, who waits for whom, traces, and the wording of reports."""
