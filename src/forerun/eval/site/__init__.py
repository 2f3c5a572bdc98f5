"""The leaderboard as a static site, which needs no network."""

from forerun.eval.site.writing import write_site

__all__ = ["write_site"]
