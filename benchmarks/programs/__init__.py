"""Whole training programs, each as its framework's users write it. None knows of this project.

A program is a function that gives a loss, its first argument's initial value, and its other arguments.
"""
