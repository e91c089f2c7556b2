"""Builds a private environment for Whetstone. Both bootstrap.py and the installers run this.

It runs before any package is installed, so it uses the standard library only.
"""
