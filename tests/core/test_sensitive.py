"""Which values count as private, and how they are masked."""

import pytest

from tlcrack.core.findings import Sensitive
from tlcrack.core.sensitive import masked

VALUES = {
    "ines.k+shop@post.example": "email",
    "(202) 555-0173": "phone",
    "+44 20 7946 0958": "phone",
    "555-0142": "phone",
    "4111 1111 1111 1111": "card",
    "GB82 WEST 1234 5698 7654 32": "iban",
    "536-90-4399": "ssn",
    "192.0.2.17": "ip",
    "tk_demo_8hw2qz71pd": "key",
    "DEMOKEYXQWZRTPLMNB7V": "key",
    "0000 7315 6628 4": "number",
}


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("frame", ["Use {}.", "{}, please", 'x = "{}"'])
def test_a_private_value_is_marked_whole_and_masked(value, frame):
    assert Sensitive.within(frame.format(value)) == (Sensitive(kind=VALUES[value], text=value),)
    assert masked(frame.format(value)) == frame.format(f"{value[: min(2, len(value) // 10)]}****[{VALUES[value]}]")


def test_a_password_is_known_by_what_comes_before_it():
    assert masked("The password is hunter22.") == "The password is ****[key]."


@pytest.mark.parametrize(
    "text",
    [
        "From 1939-1945, and on 2021-05-06 or 6-5-2021.",
        "Pi is 3.14159265, and 1,250,000 is more than 200000.",
        "The 1960s had state-of-the-art COVID-19 jokes in getElementsByClassName.",
        "The secret is patience.",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert masked(text) == text
