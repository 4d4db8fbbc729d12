"""A render route built from FastAPI, ONNX Runtime and supervision's annotators."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import supervision as sv
import uvicorn
from fastapi import FastAPI, Request, Response
from handler import PORT, WORKERS, Handler

app, handler, pool = FastAPI(), Handler(), ThreadPoolExecutor(WORKERS)
box_annotator, label_annotator = sv.BoxAnnotator(), sv.LabelAnnotator()
blur_annotator = sv.BlurAnnotator()


def render_jpeg(jpeg, style):
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    inputs, region = handler.preprocess(image)
    outputs = [output[0] for output in handler.run(inputs)]
    rows = handler.select_detections(outputs, region, image.shape[1::-1])
    detections = sv.Detections(
        np.array([row["box"] for row in rows]).reshape(-1, 4),
        class_id=np.array([row["class_id"] for row in rows], int),
    )
    if style == "blur":
        image = blur_annotator.annotate(image, detections)
    else:
        labels = [f"{row['label']} {row['score']:.2f}" for row in rows]
        image = label_annotator.annotate(
            box_annotator.annotate(image, detections), detections, labels
        )
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes(), len(rows)


@app.post("/v1/render")
async def render(request: Request, style: str = "boxes"):
    file, count = await asyncio.wrap_future(pool.submit(render_jpeg, await request.body(), style))
    return Response(file, headers={"X-Detection-Count": str(count)}, media_type="image/jpeg")


if __name__ == "__main__":
    uvicorn.run(app, port=PORT, log_level="warning", access_log=False)
