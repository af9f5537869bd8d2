const choice = document.getElementById("level-choice");

function showTimeline() {
  document.querySelectorAll(".timeline").forEach((timeline, index) => {
    timeline.hidden = index !== choice.selectedIndex;
  });
}

choice.addEventListener("change", showTimeline);
addEventListener("pageshow", showTimeline); // a reload may restore the choice
for (const link of document.querySelectorAll("[data-level]")) {
  link.addEventListener("click", () => {
    choice.value = link.dataset.level;
    showTimeline();
  });
}
