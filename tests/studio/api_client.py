"""Calling a studio's HTTP API as its page does."""

import time
from contextlib import contextmanager

import httpx2
from studio.projects import RED, make_box_mark

POLL_INTERVAL_SECONDS = 0.05  # polling without a pause would starve the training thread


@contextmanager
def open_client(url):
    with httpx2.Client(base_url=url.partition("?")[0], timeout=120, trust_env=False) as client:
        client.get(url).raise_for_status()  # sets the token cookie
        yield client


def post_json(client, path, **body):
    """POST to an API route, retrying while the model is training."""
    while (response := client.post(f"/api/{path}", json=body)).status_code == 202:
        pass
    return response


def classify_shape(client, image="c.png", **shape):
    return post_json(client, "ask", image=image, shape=shape).json()["answer"]


def add_box(client, mark_id, image="c.png", class_id="red", box=RED):
    mark = make_box_mark(mark_id, class_id, box)
    return post_json(client, "edit", op="marks", image=image, put=[mark])


def wait_for_state(client, predicate):
    while not predicate(state := client.get("/api/state").json()):
        time.sleep(POLL_INTERVAL_SECONDS)
    return state


def wait_for_training(client):
    return wait_for_state(client, lambda state: state["model"]["status"] != "learning")
