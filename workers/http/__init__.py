"""The HTTP server: health, metrics, the API and the console.

The console in `static/` is served as it is, with no build step. `screens/` has a file for each screen, which loads data
with `parts/load.js`, acts with `parts/action.js` and pages with `parts/list.js`. `parts/grant.js` says what a token can
open. `.ci/vendor` fetches the libraries in `vendor/`.
"""
