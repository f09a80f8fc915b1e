// The libraries, which the page loads as scripts. Strings only ever become text, so nothing a user sent is read as markup.

export const { createContext, render } = preact;
export const { useContext, useEffect, useLayoutEffect, useRef, useState } = preactHooks;
export const html = htm.bind(preact.h);

/** Re-renders the component whenever the window gets one of these events. */
export function useEvents(...names) {
  const [, setCount] = useState(0);
  useLayoutEffect(() => {
    const mounted = new AbortController();
    for (const name of names) addEventListener(name, () => setCount((count) => count + 1), { signal: mounted.signal });
    return () => mounted.abort();
  }, []);
}

export const announce = (name, detail) => dispatchEvent(new CustomEvent(name, { detail }));
