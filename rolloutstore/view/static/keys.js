// The page's keys, and which of them a focused control keeps for itself.

const TYPED_INTO = "input[type=search], input[type=text]";
const TOGGLES = [" ", "m", "M"]; // held down, they would flicker and end on either side

function belongsTo(control, key) {
  if (control.matches(`select, ${TYPED_INTO}`)) return true;
  if (control.matches("input[type=range]")) return key === "ArrowUp" || key === "ArrowDown";
  return control.matches("button, input") && key === " ";
}

// `actions` has a function for each key, which gets 10 with Shift and otherwise 1.
export function listenToKeys(actions) {
  // A click leaves the focus on its control. But only a user who went there with the keyboard means keys for it.
  let clicked = null;
  document.onpointerdown = ({ target, defaultPrevented }) => {
    clicked = target.closest(`button, select, input:not(${TYPED_INTO})`);
    if (defaultPrevented) document.activeElement.blur(); // as after a click anywhere else
  };
  document.onkeydown = (event) => {
    const { target, key } = event;
    if (key === "Tab") clicked = null;
    const isLeft = target === clicked && key !== "Shift";
    if (isLeft) {
      clicked = null;
      target.blur();
      if (key === "Enter") event.preventDefault();
    }
    if (target.matches(TYPED_INTO) && key === "Enter") target.blur();
    if (target.matches("select, input[type=text]") && key === "Escape") target.blur();
    if ((!isLeft && belongsTo(target, key)) || !actions.has(key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (!event.repeat || !TOGGLES.includes(key)) actions.get(key)(event.shiftKey ? 10 : 1);
  };
}
