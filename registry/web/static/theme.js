// Applies the user's saved light or dark theme. This runs before the first paint, to avoid a flash of the other theme.
{
  const root = document.documentElement;
  if (localStorage.theme) root.dataset.theme = localStorage.theme;
  document.addEventListener("click", (event) => {
    if (event.target.id !== "theme") return;
    const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.dataset.theme = (root.dataset.theme ?? systemTheme) === "dark" ? "light" : "dark";
    if (root.dataset.theme === systemTheme) delete localStorage.theme;
    else localStorage.theme = root.dataset.theme;
  });
}
