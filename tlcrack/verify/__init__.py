"""Finish each lead, settle its beginning, and judge it by one rule."""
