"""The OpenAI API over the generator.

The web server has a thread of its own (`server`, `guard`, `app`, `places`). The job's thread writes the answers
(`scheduler`). A `Choice` goes from the first to the second, and its updates come back.
"""
