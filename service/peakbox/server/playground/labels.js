// Label layout: each label lies inside the image, overlaps no other label, and occludes no box.
const MAX_LABELS = 300; // no more fit in an image
const MAX_OCCLUSION = 0.7; // the fraction of a box's area that one label may cover

const intersects = (a, b) =>
  a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

function occludes(rect, [x1, y1, x2, y2]) {
  const width = Math.min(x2, rect.x + rect.width) - Math.max(x1, rect.x);
  const height = Math.min(y2, rect.y + rect.height) - Math.max(y1, rect.y);
  return width > 0 && height > 0 && width * height > MAX_OCCLUSION * (x2 - x1) * (y2 - y1);
}

export function clampToBounds(bounds, { x, y, width, height }) {
  return {
    x: Math.max(0, Math.min(x, bounds.width - width)),
    y: Math.max(0, Math.min(y, bounds.height - height)),
    width,
    height,
  };
}

// `boxes` are in CSS pixels, by descending score. Return a rectangle for each label, or null if
// every candidate position would occlude a box or overlap an earlier label.
export function layOutLabels(bounds, boxes, measureLabel) {
  const occupied = [];
  return boxes.map(([x1, y1, x2, y2], index) => {
    if (index >= MAX_LABELS) return null;
    const { width, height } = measureLabel(index);
    for (const y of [y1 - height, y1, y2 - height, y2]) {
      for (const x of [x1, x2 - width]) {
        const rect = clampToBounds(bounds, { x, y, width, height });
        if (!occupied.some((other) => intersects(rect, other)) && !boxes.some((box) => occludes(rect, box))) {
          occupied.push(rect);
          return rect;
        }
      }
    }
    return null;
  });
}
