"""Read the reports that FPGA vendors' tools write."""

from forerun.data.reports.project import reports_in
from forerun.data.reports.reader import read_report
from forerun.data.reports.report import Report, Stage

__all__ = ["Report", "Stage", "read_report", "reports_in"]
