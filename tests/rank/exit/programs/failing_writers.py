"""Fails with its writers open, and while a thread still saves."""

import threading
import time

import writers


def save():
    with open("checkpoint", "w") as file:
        for letter in "kept":
            time.sleep(0.4)
            print(letter, end="", file=file, flush=True)


def main():
    writers.main()
    threading.Thread(target=save).start()
    raise ValueError("the loss is not a number")


if __name__ == "__main__":
    main()
